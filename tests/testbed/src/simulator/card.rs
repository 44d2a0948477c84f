//! The state of one card.

use std::{collections::BTreeMap, time::Duration};

use crate::ids::{ARRIA10, FACTORY_FUNCTION, NLB0};

pub const NORMAL_CELSIUS: u32 = 38;
const FME_REGISTERS: [&str; 5] = ["fme_errors", "pcie0_errors", "pcie1_errors", "nonfatal_errors", "catfatal_errors"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Dfl,
    IntelFpga,
}

impl Driver {
    pub fn pci_driver(self) -> &'static str {
        match self {
            Self::Dfl => "dfl-pci",
            Self::IntelFpga => "intel-fpga-pci",
        }
    }

    fn node_prefix(self) -> &'static str {
        match self {
            Self::Dfl => "dfl",
            Self::IntelFpga => "intel-fpga",
        }
    }
}

/// A card to plug in. It starts as an Arria 10 on NUMA node 0 whose one port holds nlb0.
#[derive(Clone)]
pub struct CardSpec {
    pub(super) address: String,
    pub(super) driver: Driver,
    pub(super) interface: String,
    pub(super) functions: Vec<String>,
    pub(super) boot_function: String,
    pub(super) numa_node: i32,
    pub(super) has_bmc: bool,
    pub(super) starts_bound: bool,
    pub(super) is_ofs: bool,
    pub(super) shows_afu_id: bool,
}

impl CardSpec {
    /// `address` is that of function 0, such as `0000:3b:00.0`.
    pub fn new(driver: Driver, address: &str) -> Self {
        Self {
            address: address.to_owned(),
            driver,
            interface: ARRIA10.to_owned(),
            functions: vec![NLB0.to_owned()],
            boot_function: FACTORY_FUNCTION.to_owned(),
            numa_node: 0,
            has_bmc: false,
            starts_bound: true,
            is_ofs: false,
            shows_afu_id: true,
        }
    }

    pub fn dfl(address: &str) -> Self {
        Self::new(Driver::Dfl, address)
    }

    pub fn intel_fpga(address: &str) -> Self {
        Self::new(Driver::IntelFpga, address)
    }

    pub fn interface(self, id: &str) -> Self {
        Self { interface: id.to_owned(), ..self }
    }

    /// One port for each function.
    pub fn holding(self, functions: &[&str]) -> Self {
        Self { functions: functions.iter().map(|&afu| afu.to_owned()).collect(), ..self }
    }

    /// The function that the ports hold after a reboot.
    pub fn booting_with(self, afu: &str) -> Self {
        Self { boot_function: afu.to_owned(), ..self }
    }

    /// -1 is unknown.
    pub fn numa_node(self, numa_node: i32) -> Self {
        Self { numa_node, ..self }
    }

    /// As on OFS cards: a board controller has the sensors, and the FME's own thermometer reads 0. DFL only.
    pub fn with_bmc(self) -> Self {
        Self { has_bmc: true, ..self }
    }

    /// The driver is late: it comes with `bind`.
    pub fn unbound(self) -> Self {
        Self { starts_bound: false, ..self }
    }
}

/// What a test can know about a port.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortState {
    pub afu: String,
    /// The marker of the payload that the last load put there.
    pub marker: Option<String>,
    /// Left so by a failed load, until the driver is bound again.
    pub disabled: bool,
    pub errors: u64,
    /// How many files have it open now.
    pub holders: u32,
    /// Successful opens.
    pub opens: u32,
    /// Resets by a last close, by the ioctl or by clearing errors.
    pub resets: u32,
    /// Loads begun, whatever came of them.
    pub loads: u32,
    pub failed_loads: u32,
    /// Loads begun while some file had the port open without `O_EXCL`: under another user's feet.
    pub loads_while_shared: u32,
}

/// One of a card's device nodes.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Fme,
    Port(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Physical,
    Released,
    /// Behind the card's virtual function of this index.
    Virtual(usize),
}

/// A device as its driver registered it.
#[derive(Clone, Copy)]
pub struct Node {
    /// The suffix of its name.
    pub number: u32,
    /// Never reused, so that a file opened before a rebind cannot reach the new device.
    pub serial: u64,
    pub holders: u32,
    pub exclusive: bool,
}

pub struct Port {
    pub state: PortState,
    pub attachment: Attachment,
    pub node: Option<Node>,
    /// The DFL region through which it is programmed.
    pub nested_region: Option<u32>,
    /// The class device of its virtual function, while that is bound.
    pub virtual_container: Option<u32>,
    pub last_number: Option<u32>,
}

pub struct Card {
    pub spec: CardSpec,
    pub ports: Vec<Port>,
    /// Present while the driver is bound, as is `container`.
    pub fme: Option<Node>,
    /// The class device: `region<N>` or `intel-fpga-dev.<N>`.
    pub container: Option<u32>,
    pub last_fme_number: Option<u32>,
    pub renumbers: bool,
    /// The port being loaded. The FME's lock is held meanwhile.
    pub loading: Option<usize>,
    pub load_time: Duration,
    pub fails_next_load: bool,
    pub fails_resets: bool,
    pub manager_state: &'static str,
    pub manager_status: &'static str,
    pub errors: BTreeMap<&'static str, u64>,
    pub celsius: u32,
    pub power_state: u8,
    pub all_ones: bool,
    /// The IOMMU group of each further function that is bound to `vfio-pci`.
    pub vfio_groups: BTreeMap<u8, u32>,
}

impl Card {
    pub fn new(spec: CardSpec) -> Self {
        let port = |afu: &String| Port {
            state: PortState { afu: afu.clone(), ..PortState::default() },
            attachment: Attachment::Physical,
            node: None,
            nested_region: None,
            virtual_container: None,
            last_number: None,
        };
        Self {
            ports: spec.functions.iter().map(port).collect(),
            spec,
            fme: None,
            container: None,
            last_fme_number: None,
            renumbers: false,
            loading: None,
            load_time: Duration::ZERO,
            fails_next_load: false,
            fails_resets: false,
            manager_state: "unknown",
            manager_status: "",
            errors: FME_REGISTERS.map(|register| (register, 0)).into(),
            celsius: NORMAL_CELSIUS,
            power_state: 0,
            all_ones: false,
            vfio_groups: BTreeMap::new(),
        }
    }

    pub fn node(&self, target: Target) -> Option<Node> {
        match target {
            Target::Fme => self.fme,
            Target::Port(port) => self.ports.get(port)?.node,
        }
    }

    pub fn node_mut(&mut self, target: Target) -> Option<&mut Node> {
        match target {
            Target::Fme => self.fme.as_mut(),
            Target::Port(port) => self.ports.get_mut(port)?.node.as_mut(),
        }
    }

    pub fn node_name(&self, target: Target) -> Option<String> {
        let kind = if target == Target::Fme { "fme" } else { "port" };
        Some(format!("{}-{kind}.{}", self.spec.driver.node_prefix(), self.node(target)?.number))
    }

    pub fn virtual_address(&self, index: usize) -> String {
        format!("{}{}", self.spec.address.trim_end_matches(|digit| digit != '.'), index + 1)
    }

    pub fn virtual_functions(&self) -> usize {
        self.ports.iter().filter(|port| matches!(port.attachment, Attachment::Virtual(_))).count()
    }

    /// What a live register reads as.
    pub fn register(&self, value: u64) -> u64 {
        if self.all_ones { u64::MAX } else { value }
    }

    pub fn live_id(&self, id: &str) -> String {
        if self.all_ones { "f".repeat(32) } else { id.to_owned() }
    }
}

impl Port {
    pub fn remove_node(&mut self) {
        self.node = None;
        self.state.holders = 0;
    }
}
