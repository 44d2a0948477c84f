//! What the drivers do: bind, number, open, close, load and virtualise. Nothing here waits or does I/O.

use std::collections::{BTreeMap, BTreeSet};

use fuser::Errno;

use super::{
    board::Board,
    card::{Attachment, Card, CardSpec, Driver, NORMAL_CELSIUS, Node, Target},
};
use crate::bitstream::Payload;

type Result<T = ()> = std::result::Result<T, Errno>;

/// A device node, as a file refers to it.
#[derive(Clone, Copy)]
pub struct Device {
    pub slot: usize,
    pub target: Target,
    pub serial: u64,
}

/// What writing to a sysfs file does.
#[derive(Clone, Copy)]
pub enum Control {
    Bind(Driver),
    Unbind(Driver),
    SetVirtualFunctions { slot: usize },
    ClearFmeErrors { slot: usize, register: &'static str },
    ClearPortErrors { slot: usize, port: usize },
}

/// Why a load failed.
#[derive(Clone, Copy)]
pub enum Fault {
    Crc,
    Incompatible,
    Timeout,
}

#[derive(Default)]
pub struct Host {
    /// Every address that has held a card. A card's slot is its index here.
    pub slots: Vec<String>,
    pub cards: BTreeMap<usize, Card>,
    pub boards: BTreeMap<String, Board>,
    pub last_board_number: u32,
    /// The paths of the open nodes that only one file can have open.
    pub open_exclusive_nodes: BTreeSet<String>,
    last_serial: u64,
}

impl Host {
    pub fn plug(&mut self, spec: CardSpec) -> Result<usize> {
        let slot = self.slots.iter().position(|address| *address == spec.address).unwrap_or_else(|| {
            self.slots.push(spec.address.clone());
            self.slots.len() - 1
        });
        if self.cards.contains_key(&slot) {
            return Err(Errno::EEXIST);
        }
        let starts_bound = spec.starts_bound;
        self.cards.insert(slot, Card::new(spec));
        if starts_bound {
            self.bind(slot)?;
        }
        Ok(slot)
    }

    pub fn reboot(&mut self) {
        for board in self.boards.values_mut() {
            self.last_board_number += 1;
            board.number = self.last_board_number;
        }
        for card in self.cards.values_mut() {
            unbind(card);
            card.errors.values_mut().for_each(|bits| *bits = 0);
            (card.celsius, card.power_state, card.all_ones, card.renumbers) = (NORMAL_CELSIUS, 0, false, true);
            for port in &mut card.ports {
                (port.state.afu, port.state.marker, port.state.errors) = (card.spec.boot_function.clone(), None, 0);
            }
        }
        for slot in Vec::from_iter(self.cards.keys().copied()) {
            // It was unbound just now, so this cannot fail.
            let _ = self.bind(slot);
        }
    }

    /// The card behind a file, unless the node has been removed since it was opened.
    pub fn card_of(&mut self, device: Device) -> Result<&mut Card> {
        let card = self.card(device.slot)?;
        if card.node(device.target).is_some_and(|node| node.serial == device.serial) {
            Ok(card)
        } else {
            Err(Errno::ENODEV)
        }
    }

    pub fn open(&mut self, device: Device, exclusive: bool) -> Result {
        let card = self.card_of(device)?;
        let node = card.node_mut(device.target).ok_or(Errno::ENODEV)?;
        if node.exclusive || (exclusive && node.holders > 0) {
            return Err(Errno::EBUSY);
        }
        node.holders += 1;
        node.exclusive = exclusive;
        if let Target::Port(port) = device.target {
            card.ports[port].state.holders += 1;
            card.ports[port].state.opens += 1;
        }
        Ok(())
    }

    pub fn close(&mut self, device: Device) {
        let Ok(card) = self.card_of(device) else { return };
        if let Some(node) = card.node_mut(device.target) {
            node.holders -= 1;
            node.exclusive = false;
        }
        if let Target::Port(port) = device.target {
            let state = &mut card.ports[port].state;
            state.holders -= 1;
            state.resets += u32::from(state.holders == 0);
        }
    }

    /// Like the kernel, this checks neither the payload's interface nor whether the port is in use.
    pub fn begin_load(&mut self, fme: Device, index: usize) -> Result {
        let card = self.card_of(fme)?;
        let port = card.ports.get_mut(index).ok_or(Errno::EINVAL)?;
        port.state.loads += 1;
        port.state.loads_while_shared += u32::from(port.node.is_some_and(|node| node.holders > 0 && !node.exclusive));
        port.state.marker = None;
        (card.loading, card.manager_state, card.manager_status) = (Some(index), "write", "");
        Ok(())
    }

    pub fn finish_load(&mut self, fme: Device, payload: Option<Payload>) -> Result<Option<Fault>> {
        let card = self.card_of(fme)?;
        let index = card.loading.take().ok_or(Errno::EINVAL)?;
        let told_to_fail = std::mem::take(&mut card.fails_next_load);
        let state = &mut card.ports[index].state;
        let (fault, manager_state, manager_status) = match payload {
            _ if card.all_ones => (Fault::Timeout, "write init error", ""),
            None => (Fault::Incompatible, "write complete error", "reconfig incompatible image\n"),
            Some(payload) if payload.bad || told_to_fail => {
                (Fault::Crc, "write complete error", "reconfig CRC error\n")
            }
            Some(payload) => {
                // Disables are counted, so a port that an earlier failure disabled stays so.
                (state.afu, state.marker, card.manager_state) = (payload.afu, Some(payload.marker), "operating");
                return Ok(None);
            }
        };
        state.failed_loads += 1;
        state.disabled |= card.spec.driver == Driver::Dfl;
        (card.manager_state, card.manager_status) = (manager_state, manager_status);
        Ok(Some(fault))
    }

    pub fn release_port(&mut self, fme: Device, index: usize) -> Result {
        let port = self.card_of(fme)?.ports.get_mut(index).ok_or(Errno::EINVAL)?;
        if port.attachment != Attachment::Physical || port.state.holders > 0 {
            return Err(Errno::EBUSY);
        }
        port.attachment = Attachment::Released;
        port.remove_node();
        Ok(())
    }

    pub fn assign_port(&mut self, fme: Device, index: usize) -> Result {
        let port = self.card_of(fme)?.ports.get_mut(index).ok_or(Errno::EINVAL)?;
        if port.attachment != Attachment::Released {
            return Err(Errno::EBUSY);
        }
        port.attachment = Attachment::Physical;
        self.add_port_node(fme.slot, index)
    }

    /// Whether a load holds the FME's lock.
    pub fn is_locked(&self, slot: usize) -> bool {
        self.cards.get(&slot).is_some_and(|card| card.loading.is_some())
    }

    /// The card whose FME lock a write has to wait for.
    pub fn lock_needed(&self, control: Control, text: &str) -> Option<usize> {
        match control {
            Control::Unbind(_) => self.slots.iter().position(|address| address == text),
            Control::ClearFmeErrors { slot, .. } => Some(slot),
            Control::Bind(_) | Control::SetVirtualFunctions { .. } | Control::ClearPortErrors { .. } => None,
        }
    }

    pub fn write(&mut self, control: Control, text: &str) -> Result {
        match control {
            Control::Bind(driver) => match self.function_at(driver, text)? {
                (slot, None) => self.bind(slot),
                (slot, Some(port)) => self.bind_virtual(slot, port),
            },
            Control::Unbind(driver) => {
                let (slot, port) = self.function_at(driver, text)?;
                let card = self.card(slot)?;
                match port {
                    None => card.fme.map(|_| unbind(card)),
                    Some(port) => card.ports[port].virtual_container.take().map(|_| card.ports[port].remove_node()),
                }
                .ok_or(Errno::ENODEV)
            }
            Control::SetVirtualFunctions { slot } => self.set_virtual_functions(slot, number(text)? as usize),
            Control::ClearFmeErrors { slot, register } => {
                clear(self.card(slot)?.errors.get_mut(register).ok_or(Errno::ENODEV)?, text)
            }
            Control::ClearPortErrors { slot, port } => {
                let card = self.card(slot)?;
                if card.power_state == 6 {
                    return Err(Errno::EBUSY);
                }
                let state = &mut card.ports.get_mut(port).ok_or(Errno::ENODEV)?.state;
                state.resets += 1;
                clear(&mut state.errors, text)
            }
        }
    }

    fn card(&mut self, slot: usize) -> Result<&mut Card> {
        self.cards.get_mut(&slot).ok_or(Errno::ENODEV)
    }

    /// The slot of a PCI function, and its port if it is a virtual one.
    fn function_at(&self, driver: Driver, address: &str) -> Result<(usize, Option<usize>)> {
        let mut cards = self.cards.iter().filter(|(_, card)| card.spec.driver == driver);
        let found = cards.find_map(|(&slot, card)| {
            let is_there =
                |attachment| matches!(attachment, Attachment::Virtual(n) if card.virtual_address(n) == address);
            let port = card.ports.iter().position(|port| is_there(port.attachment));
            (port.is_some() || card.spec.address == address).then_some((slot, port))
        });
        found.ok_or(Errno::ENODEV)
    }

    fn bind(&mut self, slot: usize) -> Result {
        let card = self.card(slot)?;
        if card.fme.is_some() {
            return Err(Errno::EBUSY);
        }
        let (driver, ports, avoided) =
            (card.spec.driver, card.ports.len(), card.last_fme_number.filter(|_| card.renumbers));
        let container = self.free_container(driver);
        let fme = self.new_node(driver, avoided, |card| Vec::from_iter(card.fme));
        let card = self.card(slot)?;
        (card.container, card.fme, card.last_fme_number) = (Some(container), Some(fme), Some(fme.number));
        for port in 0..ports {
            let nested_region = (driver == Driver::Dfl).then(|| self.free_container(driver));
            self.card(slot)?.ports[port].nested_region = nested_region;
            self.add_port_node(slot, port)?;
        }
        self.card(slot)?.renumbers = false;
        Ok(())
    }

    fn bind_virtual(&mut self, slot: usize, port: usize) -> Result {
        let card = self.card(slot)?;
        if card.ports[port].virtual_container.is_some() {
            return Err(Errno::EBUSY);
        }
        let driver = card.spec.driver;
        self.card(slot)?.ports[port].virtual_container = Some(self.free_container(driver));
        self.add_port_node(slot, port)
    }

    fn set_virtual_functions(&mut self, slot: usize, count: usize) -> Result {
        let card = self.card(slot)?;
        if count > card.ports.len() {
            return Err(Errno::ERANGE);
        }
        if count == card.virtual_functions() {
            return Ok(());
        }
        if card.fme.is_none() {
            return Err(Errno::ENOENT);
        }
        if count == 0 {
            for port in card.ports.iter_mut().filter(|port| matches!(port.attachment, Attachment::Virtual(_))) {
                (port.attachment, port.virtual_container) = (Attachment::Released, None);
                port.remove_node();
            }
            return Ok(());
        }
        let released =
            Vec::from_iter((0..card.ports.len()).filter(|&n| card.ports[n].attachment == Attachment::Released));
        match card.spec.driver {
            _ if card.virtual_functions() > 0 => return Err(Errno::EBUSY),
            Driver::Dfl if count != released.len() => return Err(Errno::EINVAL),
            Driver::IntelFpga if count > released.len() => return Err(Errno::EBUSY),
            _ => {}
        }
        for (index, &port) in released[..count].iter().enumerate() {
            self.card(slot)?.ports[port].attachment = Attachment::Virtual(index);
            self.bind_virtual(slot, port)?;
        }
        Ok(())
    }

    fn add_port_node(&mut self, slot: usize, port: usize) -> Result {
        let card = self.card(slot)?;
        let (driver, avoided) = (card.spec.driver, card.ports[port].last_number.filter(|_| card.renumbers));
        let node = self.new_node(driver, avoided, |card| card.ports.iter().filter_map(|port| port.node).collect());
        let port = &mut self.card(slot)?.ports[port];
        (port.node, port.last_number) = (Some(node), Some(node.number));
        Ok(())
    }

    /// Takes the lowest free number, as the kernel does. Two cards that each avoid their old one swap.
    fn new_node(&mut self, driver: Driver, avoided: Option<u32>, nodes: fn(&Card) -> Vec<Node>) -> Node {
        let taken = self.cards_of(driver).flat_map(nodes).map(|node| node.number).chain(avoided).collect();
        self.last_serial += 1;
        Node { number: lowest_free(taken), serial: self.last_serial, holders: 0, exclusive: false }
    }

    fn free_container(&self, driver: Driver) -> u32 {
        let numbers = self.cards_of(driver).flat_map(|card| {
            card.ports.iter().flat_map(|port| [port.nested_region, port.virtual_container]).chain([card.container])
        });
        lowest_free(numbers.flatten().collect())
    }

    fn cards_of(&self, driver: Driver) -> impl Iterator<Item = &Card> {
        self.cards.values().filter(move |card| card.spec.driver == driver)
    }
}

/// Forgets all that the driver knew. The functions stay, since they are in the hardware.
fn unbind(card: &mut Card) {
    (card.fme, card.container, card.loading) = (None, None, None);
    (card.manager_state, card.manager_status) = ("unknown", "");
    for port in &mut card.ports {
        port.remove_node();
        (port.attachment, port.nested_region, port.virtual_container) = (Attachment::Physical, None, None);
        port.state.disabled = false;
    }
}

fn lowest_free(taken: Vec<u32>) -> u32 {
    (0..u32::MAX).find(|number| !taken.contains(number)).unwrap_or_default()
}

/// A register is cleared by writing back its value.
fn clear(register: &mut u64, text: &str) -> Result {
    if number(text)? != *register {
        return Err(Errno::EINVAL);
    }
    *register = 0;
    Ok(())
}

fn number(text: &str) -> Result<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16))
        .map_err(|_| Errno::EINVAL)
}
