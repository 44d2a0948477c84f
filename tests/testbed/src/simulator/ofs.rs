//! The further PCI functions of an OFS card, and `vfio-pci`.

use std::fs;

use anyhow::Result;

use super::{
    CardSpec, SimulatedCard,
    card::Card,
    tree::{Entry, Tree},
};

/// Functions 1 to 3 are physical. Function 4 is the first virtual function of function 0.
const VIRTUAL: u8 = 4;

impl CardSpec {
    /// An Agilex card, whose port has no AFU ID. None of its further functions is bound.
    pub fn ofs(address: &str) -> Self {
        Self { shows_afu_id: false, ..Self::dfl(address).with_ofs_functions() }
    }

    /// The functions of an OFS card, beside a port that can be programmed as any other.
    pub fn with_ofs_functions(self) -> Self {
        Self { is_ofs: true, ..self }
    }
}

impl SimulatedCard {
    /// Binds one of functions 1 to 4 to `vfio-pci`, in an IOMMU group.
    pub fn bind_to_vfio(&self, function: u8, group: u32) -> Result<()> {
        self.with(|card| card.vfio_groups.insert(function, group)).map(drop)
    }

    /// Opens a group as another program would, until the file is dropped.
    pub fn hold_group(&self, group: u32) -> Result<fs::File> {
        Ok(fs::File::options().read(true).write(true).open(self.simulator.root.join(format!("dev/vfio/{group}")))?)
    }
}

/// `main` is the folder of function 0.
pub(super) fn render(card: &Card, main: &str, tree: &mut Tree) {
    tree.values(main, &[("device", &"0xbcce"), ("subsystem_device", &"0x1771"), ("sriov_numvfs", &1)]);
    for number in 1..=VIRTUAL {
        let (address, group) = (card.virtual_address(usize::from(number) - 1), card.vfio_groups.get(&number));
        let device = if number == VIRTUAL { 0xbccf } else { 0xbcce };
        let folder = tree.function(&address, (0x8086, device), group.map(|_| "vfio-pci"));
        if number == VIRTUAL {
            tree.link(format!("{main}/virtfn0"), &folder);
            tree.link(format!("{folder}/physfn"), main);
        }
        let Some(group) = group else { continue };
        let group_folder = format!("sys/kernel/iommu_groups/{group}");
        tree.link(format!("{group_folder}/devices/{address}"), &folder);
        tree.link(format!("{folder}/iommu_group"), &group_folder);
        tree.node("vfio/vfio", "vfio".to_owned());
        tree.insert(format!("dev/vfio/{group}"), Entry::Plain { label: format!("group {group}"), exclusive: true });
    }
}
