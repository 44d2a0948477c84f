//! The node as the agent knows it. One lock covers the ledger and the offers, so a device cannot be handed out and
//! renamed at the same time.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use gatefold_device::{Host, Record, Records};
use gatefold_model::{
    card::Card,
    id::Digest,
    inventory::{self, CardStatus},
    ledger::Ledger,
    mode::Mode,
    offer::{self, Device, Offer},
};
use gatefold_proto::Mirror;
use gatefold_service::watch::send_if_different;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::{books::Books, mishaps::Mishaps, scanner::Scan, settings::Settings, xclbin_dirs::XclbinDirs};

/// The drivers allow a card no more.
const MAX_PORTS: u32 = 4;

/// A card's address and a port's number.
type PortKey = (String, u32);

pub struct Node {
    pub host: Host,
    pub records: Records,
    pub xclbin_dirs: XclbinDirs,
    pub mishaps: Mutex<Mishaps>,
    /// Those that concern this node's cards.
    pub mappings: Mirror,
    /// The files that the node's pool is to have, and those of them that it has.
    pub to_prefetch: watch::Sender<BTreeSet<Digest>>,
    pub prefetched: watch::Sender<Vec<Digest>>,
    /// `None` before the first scan.
    pub inventory: watch::Sender<Option<Inventory>>,
    port_locks: Mutex<HashMap<PortKey, Arc<tokio::sync::Mutex<()>>>>,
    default_mode: Mode,
    state: Mutex<State>,
}

#[derive(Clone, PartialEq)]
pub struct Inventory {
    pub mode: Mode,
    pub cards: Vec<CardStatus>,
}

struct State {
    books: Books,
    cards: Vec<Card>,
    offers: Vec<Offer>,
}

impl Node {
    pub fn new(settings: &Settings, books: Books, host: Host) -> Self {
        let state = Mutex::new(State { books, cards: Vec::new(), offers: Vec::new() });
        Self {
            host,
            records: Records::new(&settings.state_dir),
            xclbin_dirs: XclbinDirs::new(
                &settings.state_dir,
                settings.host_state_dir.as_ref().unwrap_or(&settings.state_dir),
            ),
            mishaps: Mutex::default(),
            mappings: Mirror::default(),
            to_prefetch: Default::default(),
            prefetched: Default::default(),
            inventory: Default::default(),
            port_locks: Mutex::default(),
            default_mode: settings.mode,
            state,
        }
    }

    pub fn cards(&self) -> Vec<Card> {
        self.state.lock().cards.clone()
    }

    /// The devices that may go to a new holder.
    pub fn open_devices(&self) -> Vec<Device> {
        let state = self.state.lock();
        let devices = state.offers.iter().map(|offer| &offer.device);
        devices.filter(|device| self.check_open(device, state.books.ledger()).is_ok()).cloned().collect()
    }

    /// Kubelet may hand a device on before the agent has seen its last holder go. The pod then fails, and is replaced.
    /// Letting it in would keep a busy card from ever being drained.
    fn check_open(&self, device: &Device, ledger: &Ledger) -> Result<()> {
        let mode = ledger.mode_override.unwrap_or(self.default_mode);
        ensure!(!ledger.is_cordoned(device), "device {} is cordoned", device.id);
        ensure!(device.mode.is_none_or(|own| own == mode), "device {} is changing to mode {mode}", device.id);
        Ok(())
    }

    pub fn takes_xclbins(&self) -> bool {
        self.state.lock().offers.iter().any(|offer| offer.device.takes_xclbin)
    }

    pub fn ledger(&self) -> Ledger {
        self.state.lock().books.ledger().clone()
    }

    pub fn amend<T>(&self, change: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        self.state.lock().books.amend(change)
    }

    /// Under the lock, so that no directory is made in between.
    pub fn sweep_xclbin_dirs(&self) {
        if let Err(error) = self.xclbin_dirs.sweep(self.state.lock().books.ledger()) {
            warn!(%error, "cannot remove the xclbins of a past allocation");
        }
    }

    /// Takes one step towards what should be advertised, and returns what now is.
    pub fn replan(&self, scan: Scan) -> Vec<Offer> {
        let mut state = self.state.lock();
        let ledger = state.books.ledger();
        let mode = ledger.mode_override.unwrap_or(self.default_mode);
        let is_listed = |device: &Device| ledger.allocations.get(&device.id).is_some_and(|held| held.holder.is_some());
        let offers = offer::step(&state.offers, offer::plan(&scan.to_offer, mode, ledger, is_listed));
        log_changes(&state.offers, &offers);
        let inventory = Some(Inventory { mode, cards: inventory::describe(&scan.seen, &offers, ledger) });
        send_if_different(&self.inventory, inventory);
        (state.cards, state.offers) = (scan.seen, offers.clone());
        offers
    }

    /// Records that kubelet is handing these devices to a container. Also gives its xclbin directory, if any.
    pub fn allocate(&self, resource: &str, ids: &[String]) -> Result<(Vec<Device>, Option<String>)> {
        let State { books, offers, .. } = &mut *self.state.lock();
        let offered = |id: &String| {
            let offer = offers.iter().find(|offer| offer.device.id == *id && offer.device.resource == resource);
            offer
                .map(|offer| offer.device.clone())
                .with_context(|| format!("device {id} is no longer offered as {resource}"))
        };
        let devices = ids.iter().map(offered).collect::<Result<Vec<_>>>()?;
        devices.iter().try_for_each(|device| self.check_open(device, books.ledger()))?;
        devices.iter().try_for_each(|device| self.distrust_images(device))?;
        let xclbin_dir = devices.iter().any(|device| device.takes_xclbin).then(XclbinDirs::new_name);
        if let Some(name) = &xclbin_dir {
            self.xclbin_dirs.fill(name, &Default::default()).context("cannot make a directory for xclbins")?;
        }
        books.amend(|ledger| {
            for device in &devices {
                ledger.allocate(device.clone()).xclbin_dir = xclbin_dir.clone();
            }
            Ok(())
        })?;
        info!(resource, devices = ids.join(","), "allocated");
        Ok((devices, xclbin_dir))
    }

    /// Whoever has the management device can load anything into any port, even one that is not in sight.
    pub fn distrust_images(&self, device: &Device) -> Result<()> {
        for port in (0..MAX_PORTS).filter(|_| device.mode == Some(Mode::RegionDevel)) {
            if !matches!(self.records.get(&device.card, port), Ok(Some(Record::Tenant))) {
                self.records.set(&device.card, port, &Record::Tenant)?;
            }
        }
        Ok(())
    }

    /// Held by whatever resets, loads or verifies a port.
    pub fn port_lock(&self, card: &str, port: u32) -> Arc<tokio::sync::Mutex<()>> {
        self.port_locks.lock().entry((card.to_owned(), port)).or_default().clone()
    }

    /// Whether the agent is at work on one of the card's ports.
    pub fn is_busy(&self, card: &str) -> bool {
        self.port_locks.lock().iter().any(|((address, _), lock)| address == card && lock.try_lock().is_err())
    }
}

fn log_changes(old: &[Offer], new: &[Offer]) {
    for Offer { device, .. } in old.iter().filter(|old| !new.iter().any(|new| new.device.is_same_offer(&old.device))) {
        info!(device = device.id, resource = device.resource, "withdrew a device");
    }
    for Offer { device, fault } in new.iter().filter(|offer| !old.contains(offer)) {
        match fault {
            Some(fault) => warn!(device = device.id, resource = device.resource, %fault, "a device is unhealthy"),
            None => info!(device = device.id, resource = device.resource, "offering a device"),
        }
    }
}
