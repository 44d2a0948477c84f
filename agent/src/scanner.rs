//! Reads the cards, each on a thread of its own, so that one that hangs hides no other.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use gatefold_model::card::{Card, Fault, Reason};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::{Instant, timeout_at},
};
use tracing::warn;

use crate::node::Node;

/// How long a scan waits for its cards. One that takes longer keeps its last state.
const PATIENCE: Duration = Duration::from_millis(500);
const NOT_RESPONDING_AFTER: Duration = Duration::from_secs(5);
/// Well over the millisecond that a reset disables a port for.
const RESET_TIME: Duration = Duration::from_millis(50);

pub struct Scan {
    pub seen: Vec<Card>,
    /// The same, but a faulty card keeps the IDs that it last had, and so is unhealthy under its name instead of gone.
    pub to_offer: Vec<Card>,
}

#[derive(Default)]
struct Tracked {
    reading: Option<(JoinHandle<Option<Card>>, Instant)>,
    seen: Option<Card>,
    to_offer: Option<Card>,
}

pub struct Scanner {
    node: Arc<Node>,
    /// `None` until the host has been listed once.
    cards: Option<BTreeMap<String, Tracked>>,
}

impl Scanner {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, cards: None }
    }

    pub async fn scan(&mut self) -> Result<Scan> {
        let host = self.node.host.clone();
        let cards = match (spawn_blocking(move || host.addresses()).await?, &mut self.cards) {
            (Ok(addresses), known) => {
                let mut earlier = known.take().unwrap_or_default();
                known.insert(
                    addresses
                        .into_iter()
                        .map(|address| (address.clone(), earlier.remove(&address).unwrap_or_default()))
                        .collect(),
                )
            }
            (Err(error), Some(known)) => {
                warn!(%error, "cannot look for new cards");
                known
            }
            (Err(error), None) => return Err(error.into()),
        };
        for (address, card) in cards.iter_mut() {
            let (node, address) = (self.node.clone(), address.clone());
            card.reading.get_or_insert_with(|| (spawn_blocking(move || read(&node, &address)), Instant::now()));
        }
        let deadline = Instant::now() + PATIENCE;
        for (address, card) in cards.iter_mut() {
            card.collect(address, deadline, &self.node).await;
        }
        Ok(Scan {
            seen: cards.values().filter_map(|card| card.seen.clone()).collect(),
            to_offer: cards.values().filter_map(|card| card.to_offer.clone()).collect(),
        })
    }
}

impl Tracked {
    async fn collect(&mut self, address: &str, deadline: Instant, node: &Node) {
        let Some((reading, since)) = &mut self.reading else { return };
        let faulty = |seen: Option<Card>, fault| {
            let card = seen.unwrap_or_else(|| Card { pci_address: address.to_owned(), ..Card::default() });
            Some(Card { fault: Some(fault), ..card })
        };
        match timeout_at(deadline, reading).await {
            Ok(result) => {
                self.reading = None;
                self.seen = result.unwrap_or_else(|error| {
                    faulty(self.seen.take(), Fault::new(Reason::Unreadable, error.to_string()))
                });
            }
            // A load holds the driver's lock, and a read may wait for it.
            Err(_) if node.is_busy(address) => *since = Instant::now(),
            Err(_) if since.elapsed() < NOT_RESPONDING_AFTER => {}
            Err(_) => {
                self.seen = faulty(self.seen.take(), Fault::new(Reason::NotResponding, "reading it does not return"))
            }
        }
        self.to_offer = self.seen.clone().map(|card| with_last_ids(card, self.to_offer.as_ref()));
    }
}

/// One card, with what the agent knows about it beyond sysfs. Blocks.
pub fn read(node: &Node, address: &str) -> Option<Card> {
    let mut card = node.host.card(address)?;
    if card.ports.iter().flat_map(|port| &port.fault).any(|fault| fault.reason == Reason::PortDisabled) {
        std::thread::sleep(RESET_TIME);
        card = node.host.card(address)?;
    }
    node.records.mark_tenant_images(&mut card);
    for port in &mut card.ports {
        if port.fault.is_none() {
            port.fault = node.failed_resets.lock().get(&(address.to_owned(), port.number)).cloned();
        }
    }
    Some(card)
}

fn with_last_ids(mut card: Card, last: Option<&Card>) -> Card {
    let Some(last) = last else { return card };
    let card_is_faulty = card.fault.is_some();
    if card_is_faulty && card.interface.is_none_or(|id| id.is_all_ones()) {
        card.interface = last.interface;
    }
    for port in card.ports.iter_mut().filter(|port| card_is_faulty || port.fault.is_some()) {
        let earlier = last.ports.iter().find(|earlier| earlier.number == port.number);
        if let Some(earlier) = earlier.filter(|_| port.afu.id().is_none_or(|id| id.is_all_ones())) {
            port.afu = earlier.afu;
        }
    }
    card
}

#[cfg(test)]
mod tests {
    use gatefold_model::card::{Afu, Port};

    use super::*;

    #[test]
    fn only_a_faulty_port_keeps_the_function_that_it_last_had() {
        let card = |afu, fault| Card { ports: vec![Port { afu, fault, ..Port::default() }], ..Card::default() };
        let last = card(Afu::Loaded("12345678".parse().unwrap()), None);
        let afu = |now| with_last_ids(now, Some(&last)).ports[0].afu;
        assert_eq!(afu(card(Afu::Absent, Some(Fault::new(Reason::NotResponding, "")))), last.ports[0].afu);
        assert_eq!(afu(card(Afu::Disabled, None)), Afu::Disabled);
    }
}
