//! PCI functions that are driven from user space.

use gatefold_model::card::{Fault, Reason};

use crate::{pci::Function, sysfs};

pub const DRIVER: &str = "vfio-pci";
/// Gives no access by itself, and every user of a group needs it.
pub const CONTAINER_NODE: &str = "/dev/vfio/vfio";

pub fn is_bound(function: &Function) -> bool {
    function.driver().as_deref() == Some(DRIVER)
}

/// Only one file can have this node open, and opening it touches no device.
pub fn group_node(function: &Function) -> Result<String, Fault> {
    let missing =
        || sysfs::fault(Reason::Unreadable, &function.dir.join("iommu_group"), "is missing; is the IOMMU on?");
    function.iommu_group().map(|group| format!("/dev/vfio/{group}")).ok_or_else(missing)
}

/// The driver enables a function for as long as a process has it open.
pub fn is_open(function: &Function) -> bool {
    function.number::<u64>("enable").is_some_and(|count| count > 0)
}
