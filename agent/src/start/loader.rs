//! Loads bitstreams, so that a bad one costs the node as few cards as can be, and a bad card as few bitstreams.
//!
//! A failed load can disable a port until its driver is rebound. So a file is loaded into one port at a time until it
//! has once succeeded, and is quarantined if it fails instead. A file that has succeeded is quarantined only when it
//! has since failed on two cards.

use std::{collections::HashMap, sync::Arc, time::Instant};

use anyhow::{Result, bail};
use gatefold_bitstream::Bitstream;
use gatefold_device::{Entry, LoadError, LoadOptions, Outcome, Quarantine, Record};
use gatefold_model::{card::Card, id::Digest};
use gatefold_service::metrics::{Counters, Metrics};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::task::spawn_blocking;
use tracing::{error, info};

use crate::{node::Node, settings::Settings};

const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
enum Standing {
    Untried,
    Proven,
    /// It was proven, and has since failed on this card.
    Doubted(String),
}

impl Standing {
    /// What a failure on `card` leaves of it. `None` means quarantine.
    fn after_failure(&self, card: &str) -> Option<Self> {
        match self {
            Self::Untried => None,
            Self::Doubted(other) if other != card => None,
            Self::Proven | Self::Doubted(_) => Some(Self::Doubted(card.to_owned())),
        }
    }
}

pub struct Loader {
    node: Arc<Node>,
    quarantine: Quarantine,
    /// Each is locked for the length of a load, unless the file is proven.
    standings: Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<Standing>>>>,
    outcomes: Counters<1>,
    durations: Histogram,
}

impl Loader {
    pub fn new(settings: &Settings, node: Arc<Node>, metrics: &Metrics) -> Self {
        Self {
            node,
            quarantine: Quarantine::new(&settings.state_dir),
            standings: Mutex::default(),
            outcomes: metrics.add("agent_loads", "Bitstreams that a port was to hold, by outcome"),
            durations: metrics.histogram(
                "agent_load_duration_seconds",
                "The time of a load",
                exponential_buckets(0.125, 2.0, 10),
            ),
        }
    }

    pub async fn load(&self, card: &Card, port: u32, bitstream: &Arc<Bitstream>, options: LoadOptions) -> Result<()> {
        let count = |outcome| self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        let (digest, address) = (bitstream.digest(), &card.pci_address);
        if !options.force_reload && gatefold_device::holds(&self.node.records, card, port, digest) {
            count("skipped");
            return Ok(());
        }
        // Or else the bitstream would be blamed for the card's fault.
        if let Some(fault) = &card.fault {
            bail!("card {address} is not programmed while it is unhealthy: {fault}");
        }
        let standing = self.standing(digest);
        let on_trial = Some(standing.lock().await).filter(|standing| **standing != Standing::Proven);
        if let Some(Entry { card, cause }) = self.quarantine.get(digest)? {
            count("quarantined");
            bail!(
                "bitstream {digest} is quarantined on this node, because loading it into card {card} failed: {cause}. \
                 Replace the file, or run `kubectl fpga bitstream quarantine lift` on the node"
            );
        }

        let started = Instant::now();
        let (node, target, image) = (self.node.clone(), card.clone(), bitstream.clone());
        let result = spawn_blocking(move || node.host.load(&node.records, &target, port, &image, options)).await?;
        match &result {
            Ok(Outcome::AlreadyLoaded) => drop(count("skipped")),
            Err(LoadError::Untouched(_)) => drop(count("refused")),
            Ok(Outcome::Loaded) | Err(LoadError::Unrecorded(_)) => {
                count("loaded");
                self.durations.observe(started.elapsed().as_secs_f64());
                info!(card = address, port, afu = %bitstream.afu(), %digest, took = ?started.elapsed(), "loaded a bitstream");
                self.node.mishaps.lock().loaded(address, port);
                on_trial.into_iter().for_each(|mut standing| *standing = Standing::Proven);
            }
            Err(LoadError::Failed { cause, .. }) => {
                count("failed");
                self.node.mishaps.lock().load_failed(address, port, cause, Instant::now());
                let mut standing = if let Some(held) = on_trial { held } else { standing.lock().await };
                if let Some(next) = standing.after_failure(address) {
                    *standing = next;
                } else if let Err(error) =
                    self.quarantine.add(digest, &Entry { card: address.clone(), cause: cause.clone() })
                {
                    error!(%digest, %error, "cannot quarantine a bitstream");
                }
            }
        }
        Ok(result.map(drop)?)
    }

    fn standing(&self, digest: Digest) -> Arc<tokio::sync::Mutex<Standing>> {
        let mut standings = self.standings.lock();
        if standings.len() >= MAX_REMEMBERED {
            standings.retain(|_, standing| Arc::strong_count(standing) > 1);
        }
        // The ports' records carry the proof across a restart of the agent.
        let is_in = |card: &Card, port| matches!(self.node.records.get(&card.pci_address, port), Ok(Some(Record::Loaded { digest: loaded, .. })) if loaded == digest);
        let is_proven = || self.node.cards().iter().any(|card| card.ports.iter().any(|port| is_in(card, port.number)));
        standings
            .entry(digest)
            .or_insert_with(|| Arc::new(if is_proven() { Standing::Proven } else { Standing::Untried }.into()))
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_card_cannot_quarantine_a_proven_file() {
        assert_eq!(Standing::Untried.after_failure("a"), None);
        let doubted = Standing::Proven.after_failure("a").and_then(|standing| standing.after_failure("a")).unwrap();
        assert_eq!(doubted.after_failure("b"), None);
    }
}
