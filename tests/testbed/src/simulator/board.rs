//! Cards that the agent only hands out. Their nodes take no requests, since only a workload would open them.

use anyhow::{Context, Result};

use super::{Simulator, tree::Tree};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Under XRT: `xocl` on the user function, and `xclmgmt` on function 0 if the host has it.
    Alveo,
    /// Under `ami`, whose nodes have no place below the function.
    V80,
    /// A design on the `xdma` driver, with several nodes.
    Xdma,
}

/// A card to plug in, and then its state. Tests change that through [`SimulatedBoard::change`].
#[derive(Clone)]
pub struct Board {
    kind: Kind,
    address: String,
    /// What the driver numbers its files by.
    pub(super) number: u32,
    pub ids: (u16, u16),
    pub bound: bool,
    pub ready: bool,
    pub shell: String,
    pub serial: String,
    pub has_management: bool,
    pub has_qdma: bool,
}

impl Board {
    /// A U55C. `address` is that of the user function, such as `0000:81:00.1`.
    pub fn alveo(address: &str, shell: &str) -> Self {
        Self { shell: shell.to_owned(), has_management: true, ..Self::new(Kind::Alveo, address, 0x505d) }
    }

    /// One of the two FPGAs of the U30 that has this serial number.
    pub fn u30(address: &str, serial: &str) -> Self {
        Self { ids: (0x10ee, 0x513d), serial: serial.to_owned(), ..Self::alveo(address, "xilinx_u30_gen3x4_base_2") }
    }

    pub fn v80(address: &str) -> Self {
        Self::new(Kind::V80, address, 0x50b4)
    }

    pub fn xdma(address: &str) -> Self {
        Self::new(Kind::Xdma, address, 0x7024)
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn new(kind: Kind, address: &str, device: u16) -> Self {
        Self {
            kind,
            address: address.to_owned(),
            number: 0,
            ids: (0x10ee, device),
            bound: true,
            ready: true,
            shell: String::new(),
            serial: format!("XFL{address}"),
            has_management: false,
            has_qdma: false,
        }
    }

    fn render_alveo(&self, tree: &mut Tree) {
        let Self { address, number, .. } = self;
        if self.has_management {
            let address = format!("{}0", address.trim_end_matches('1'));
            let folder = tree.function(&address, (self.ids.0, self.ids.1 - 1), self.bound.then_some("xclmgmt"));
            if self.bound {
                tree.values(&folder, &[("mgmt_pf", &""), ("ready", &1), ("dev_offline", &0)]);
                tree.values(&folder, &[("instance", &instance(&address))]);
                tree.node(&format!("xclmgmt{}", instance(&address)), format!("{address} management"));
            }
        }
        let folder = tree.function(address, self.ids, self.bound.then_some("xocl"));
        if !self.bound {
            return;
        }
        let ready = format!("{:#x}", u8::from(self.ready));
        tree.values(&folder, &[("user_pf", &""), ("ready", &ready), ("dev_offline", &0)]);
        tree.values(&format!("{folder}/rom.u.{number}"), &[("VBNV", &self.shell), ("timestamp", &0)]);
        tree.values(&format!("{folder}/xmc.u.{number}"), &[("serial_num", &self.serial)]);
        let hwmon = format!("{folder}/hwmon/hwmon{}", 100 + number);
        tree.values(&hwmon, &[("temp4_label", &"FPGA TEMP"), ("temp4_input", &41_000), ("power1_input", &18_000_000)]);
        let minor = 128 + number;
        tree.values(&format!("{folder}/drm/renderD{minor}"), &[("dev", &format!("226:{minor}"))]);
        tree.node(&format!("dri/renderD{minor}"), format!("{address} render"));
        if self.has_qdma {
            tree.values(&format!("{folder}/dma.qdma.u.{number}"), &[("uevent", &"")]);
            tree.node(&format!("xfpga/dma.qdma.u{}.0", instance(address)), format!("{address} qdma"));
        }
    }

    fn render_v80(&self, tree: &mut Tree) {
        let folder = tree.function(&self.address, self.ids, self.bound.then_some("ami"));
        if self.bound {
            tree.values(&folder, &[("dev_state", &if self.ready { "READY" } else { "NO_AMC" })]);
            tree.node(&format!("ami{}", self.number), format!("{} ami", self.address));
        }
    }

    fn render_xdma(&self, tree: &mut Tree) {
        let folder = tree.function(&self.address, self.ids, self.bound.then_some("xdma"));
        for (minor, role) in ["user", "control", "h2c_0", "c2h_0"].into_iter().enumerate().filter(|_| self.bound) {
            let name = format!("xdma{}_{role}", self.number);
            tree.values(&format!("{folder}/xdma/{name}"), &[("dev", &format!("{}:{minor}", 500 + self.number))]);
            tree.node(&name, format!("{} {role}", self.address));
        }
    }
}

pub(super) fn render<'a>(boards: impl Iterator<Item = &'a Board>, tree: &mut Tree) {
    let mut ami_lines = Vec::new();
    for board in boards {
        match board.kind {
            Kind::Alveo => board.render_alveo(tree),
            Kind::V80 => board.render_v80(tree),
            Kind::Xdma => board.render_xdma(tree),
        }
        if board.kind == Kind::V80 && board.bound {
            ami_lines.push(format!("{} {} {}", &board.address["0000:".len()..], board.number, 100 + board.number));
        }
    }
    if !ami_lines.is_empty() {
        let table = format!("{}\n{}", ami_lines.len(), ami_lines.join("\n"));
        tree.values("sys/bus/pci/drivers/ami", &[("devices", &table)]);
        tree.node("ami0", "ami driver".to_owned());
    }
}

fn instance(address: &str) -> u32 {
    let parts = Vec::from_iter(address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).unwrap_or(0)));
    parts.iter().zip([65536, 256, 8, 1]).map(|(part, weight)| part * weight).sum()
}

impl Simulator {
    /// Replaces any board at the same address. Its files get a number that none has had before.
    pub fn plug_board(&self, board: Board) -> Result<SimulatedBoard> {
        let address = board.address.clone();
        self.change(|host| {
            host.last_board_number += 1;
            host.boards.insert(address.clone(), Board { number: host.last_board_number, ..board });
        })?;
        Ok(SimulatedBoard { address, simulator: self.clone() })
    }
}

pub struct SimulatedBoard {
    pub address: String,
    simulator: Simulator,
}

impl SimulatedBoard {
    pub fn change(&self, change: impl FnOnce(&mut Board)) -> Result<()> {
        self.simulator.change(|host| host.boards.get_mut(&self.address).map(change))?.context("the board is unplugged")
    }

    /// Takes the board off the bus, as a reset does. Plugging in the result ends the reset.
    pub fn unplug(&self) -> Result<Board> {
        self.simulator.change(|host| host.boards.remove(&self.address))?.context("the board is already gone")
    }
}
