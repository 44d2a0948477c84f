//! Learns who holds each device, and when it is free again. Kubelet announces neither.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use gatefold_model::{
    card::Card,
    ledger::{self, Allocation, Ledger, Listed},
    mode::Mode,
    offer::{self, Device},
};
use gatefold_service::{backoff::Backoff, client::describe};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use crate::{kubelet::PodResources, node::Node, uplink::Uplink};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// With nothing allocated, kubelet is asked only in case the ledger has missed something.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// Kubelet lists a device a moment after `Allocate` returns.
const SETTLING_TIME: Duration = Duration::from_secs(3);

pub async fn follow(node: &Node, pods: &PodResources, uplink: &Uplink) {
    let mut tracker = Tracker {
        first_seen: HashMap::new(),
        unlisted: Vec::new(),
        backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(30)),
        next_inquiry: Instant::now(),
    };
    let (mut last_success, mut last_error) = (None::<Instant>, None);
    loop {
        sleep(POLL_INTERVAL).await;
        let is_due = last_success.is_none_or(|last| last.elapsed() > IDLE_POLL_INTERVAL);
        if node.ledger().allocations.is_empty() && (!is_due || node.cards().is_empty()) {
            continue;
        }
        let error = tracker.poll(node, pods, uplink).await.err().map(|error| describe(&error));
        match &error {
            None => last_success = Some(Instant::now()),
            Some(cause) if error != last_error => warn!(cause, "cannot tell who holds the devices"),
            Some(_) => {}
        }
        last_error = error;
    }
}

struct Tracker {
    /// By serial.
    first_seen: HashMap<u64, Instant>,
    unlisted: Vec<u64>,
    /// A plain init container can keep a device unlisted for as long as its pod lives.
    backoff: Backoff,
    next_inquiry: Instant,
}

impl Tracker {
    async fn poll(&mut self, node: &Node, pods: &PodResources, uplink: &Uplink) -> Result<()> {
        // Read first: what kubelet then says is no evidence about any later hand-out.
        let before = node.ledger();
        let listed = pods.list().await?;
        let cards = node.cards();
        node.amend(|ledger| {
            note_holders(ledger, &before, &listed);
            adopt(ledger, &before, &listed, &cards);
            Ok(())
        })?;

        let now = Instant::now();
        let first_seen = |held: &Allocation| self.first_seen.get(&held.serial).copied().unwrap_or(now);
        let settled = before.allocations.values().filter(|held| now - first_seen(held) >= SETTLING_TIME);
        let unlisted: Vec<_> = settled.filter(|held| entry_for(&held.device, &listed).is_none()).collect();
        self.first_seen = before.allocations.values().map(|held| (held.serial, first_seen(held))).collect();
        if unlisted.iter().any(|held| !self.unlisted.contains(&held.serial)) {
            self.backoff.reset();
            self.next_inquiry = now;
        }
        self.unlisted = unlisted.iter().map(|held| held.serial).collect();
        if unlisted.is_empty() || now < self.next_inquiry || uplink.controller.channel().is_err() {
            return Ok(());
        }

        self.next_inquiry = now + self.backoff.delay();
        let claims = uplink.claims().await?;
        let (free, doubtful): (Vec<_>, Vec<_>) =
            unlisted.into_iter().partition(|held| ledger::is_free(&held.device, &listed, &claims));
        doubtful
            .iter()
            .for_each(|held| debug!(device = held.device.id, "a pod may hold this device without being listed"));
        node.amend(|ledger| {
            for held in free {
                if ledger.current(&held.device.id, held.serial).is_some() {
                    ledger.allocations.remove(&held.device.id);
                    info!(device = held.device.id, "released");
                }
            }
            Ok(())
        })?;
        node.sweep_xclbin_dirs();
        Ok(())
    }
}

fn entry_for<'a>(device: &Device, listed: &'a [Listed]) -> Option<&'a Listed> {
    listed.iter().find(|entry| entry.id == device.id && entry.resource == device.resource)
}

fn note_holders(ledger: &mut Ledger, before: &Ledger, listed: &[Listed]) {
    for (id, earlier) in &before.allocations {
        if let Some(allocation) = ledger.current(id, earlier.serial) {
            allocation.holder = entry_for(&allocation.device, listed).map(|entry| entry.holder.clone());
        }
    }
}

/// Takes note of held devices that the ledger lacks, as after the state directory was lost.
fn adopt(ledger: &mut Ledger, before: &Ledger, listed: &[Listed], cards: &[Card]) {
    let modes = [Mode::Af, Mode::Region, Mode::RegionDevel];
    for offer in cards.iter().flat_map(|card| modes.into_iter().flat_map(|mode| offer::of_card(card, mode))) {
        let is_known = [&*ledger, before].iter().any(|ledger| ledger.allocations.contains_key(&offer.device.id));
        if let Some(entry) = entry_for(&offer.device, listed).filter(|_| !is_known) {
            // Which paths kubelet was given is not known, so none can be vouched for at a restart.
            ledger.allocate(Device { nodes: Vec::new(), ..offer.device }).holder = Some(entry.holder.clone());
        }
    }
}
