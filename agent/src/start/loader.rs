//! Finds bitstreams and loads them, so that a bad one costs the node as few cards as can be.
//!
//! A failed load can disable a port until its driver is rebound. So a file is loaded into one port at a time until it
//! has once succeeded, and is quarantined if it fails instead. A file that has succeeded gets the benefit of the doubt
//! once, since the card may be at fault.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use gatefold_bitstream::{Bitstream, Store};
use gatefold_device::{Entry, LoadError, LoadOptions, Outcome, Quarantine};
use gatefold_model::{card::Card, id::Digest, mapping::Grant};
use gatefold_service::metrics::{Counters, Metrics};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::task::spawn_blocking;
use tracing::{error, info};

use crate::{node::Node, settings::Settings};

const MAX_REMEMBERED: usize = 1024;

/// Whether a file has been loaded successfully. Locked for the length of a load that is to find out.
type Trial = Arc<tokio::sync::Mutex<bool>>;

pub struct Loader {
    node: Arc<Node>,
    store: Arc<Store>,
    quarantine: Quarantine,
    trials: Mutex<HashMap<Digest, Trial>>,
    outcomes: Counters<1>,
    durations: Histogram,
}

impl Loader {
    pub fn new(settings: &Settings, node: Arc<Node>, metrics: &Metrics) -> Self {
        Self {
            node,
            store: Arc::new(Store::new(&settings.bitstream_dir)),
            quarantine: Quarantine::new(&settings.state_dir),
            trials: Mutex::default(),
            outcomes: metrics.add("agent_loads", "Bitstreams that a port was to hold, by outcome"),
            durations: metrics.histogram(
                "agent_load_duration_seconds",
                "The time of a load",
                exponential_buckets(0.125, 2.0, 10),
            ),
        }
    }

    pub async fn read(&self, grants: &[Grant]) -> Result<BTreeMap<Grant, Arc<Bitstream>>> {
        let (store, grants) = (self.store.clone(), BTreeSet::from_iter(grants.iter().copied()));
        let read = move |grant: Grant| {
            let bitstream = store.find(grant.interface, grant.afu)?;
            ensure!(
                grant.digest.is_none_or(|digest| digest == bitstream.digest()),
                "this node has no file for {grant}"
            );
            Ok((grant, Arc::new(bitstream)))
        };
        spawn_blocking(move || grants.into_iter().map(read).collect()).await?
    }

    pub async fn load(&self, card: &Card, port: u32, bitstream: &Arc<Bitstream>, force: bool) -> Result<()> {
        let count = |outcome| self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        let (digest, address) = (bitstream.digest(), &card.pci_address);
        if !force && gatefold_device::holds(&self.node.records, card, port, digest) {
            count("skipped");
            return Ok(());
        }
        // Or else the bitstream would be blamed for the card's fault.
        if let Some(fault) = &card.fault {
            bail!("card {address} is not programmed while it is unhealthy: {fault}");
        }
        let trial = self.trial(digest);
        let on_trial = Some(trial.lock().await).filter(|proven| !**proven);
        if let Some(Entry { card, cause }) = self.quarantine.get(digest)? {
            count("quarantined");
            bail!(
                "bitstream {digest} is quarantined on this node, because loading it into card {card} failed: {cause}. \
                 Replace the file, or run `kubectl fpga bitstream quarantine lift` on the node"
            );
        }

        let started = Instant::now();
        let (node, target, image) = (self.node.clone(), card.clone(), bitstream.clone());
        let options = LoadOptions { force_reload: force, from_tenant: false };
        let result = spawn_blocking(move || node.host.load(&node.records, &target, port, &image, options)).await?;
        match (&result, on_trial) {
            (Ok(Outcome::AlreadyLoaded), _) => drop(count("skipped")),
            (Err(LoadError::Untouched(_)), _) => drop(count("refused")),
            (Ok(Outcome::Loaded) | Err(LoadError::Unrecorded(_)), on_trial) => {
                count("loaded");
                self.durations.observe(started.elapsed().as_secs_f64());
                info!(card = address, port, afu = %bitstream.afu(), %digest, took = ?started.elapsed(), "loaded a bitstream");
                on_trial.into_iter().for_each(|mut proven| *proven = true);
            }
            (Err(LoadError::Failed { cause, .. }), on_trial) => {
                count("failed");
                if on_trial.is_none() {
                    *trial.lock().await = false;
                } else if let Err(error) =
                    self.quarantine.add(digest, &Entry { card: address.clone(), cause: cause.clone() })
                {
                    error!(%digest, %error, "cannot quarantine a bitstream");
                }
            }
        }
        Ok(result.map(drop)?)
    }

    fn trial(&self, digest: Digest) -> Trial {
        let mut trials = self.trials.lock();
        if trials.len() >= MAX_REMEMBERED {
            trials.retain(|_, trial| Arc::strong_count(trial) > 1);
        }
        trials.entry(digest).or_default().clone()
    }
}
