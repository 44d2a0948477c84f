//! What must be true before a container starts: its devices are its own, and hold what it was granted.
//!
//! Kubelet gives up on a call after 30 s and tries again. So the work is a task of its own, which later calls join.

mod entitlement;
mod loader;
mod ports;
mod verify;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use gatefold_bitstream::Store;
use gatefold_device::LoadOptions;
use gatefold_model::{card::Card, ledger::Allocation};
use gatefold_service::{
    client::describe,
    metrics::{Counters, Metrics},
};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use tracing::warn;

use self::{entitlement::Bitstreams, loader::Loader};
use crate::{
    delivery::Delivery,
    kubelet::PodResources,
    node::Node,
    settings::{BetweenTenants, Settings},
    uplink::Uplink,
};

/// Just inside kubelet's limit, so that the pod's event says why it is waiting.
const REPLY_TIMEOUT: Duration = Duration::from_secs(28);
/// How long a shutdown waits for loads.
pub const FINISH_TIMEOUT: Duration = Duration::from_secs(20);

type Preparation = Shared<BoxFuture<'static, Result<(), String>>>;

pub struct Starter {
    node: Arc<Node>,
    pods: PodResources,
    uplink: Uplink,
    store: Arc<Store>,
    delivery: Arc<Delivery>,
    loader: Loader,
    between_tenants: BetweenTenants,
    /// By the serials of their allocations.
    under_way: Mutex<HashMap<Vec<u64>, Preparation>>,
    tasks: TaskTracker,
    outcomes: Counters<1>,
}

impl Starter {
    pub fn new(
        settings: &Settings,
        node: Arc<Node>,
        pods: PodResources,
        uplink: Uplink,
        delivery: Arc<Delivery>,
        metrics: &Metrics,
    ) -> Self {
        Self {
            loader: Loader::new(settings, node.clone(), metrics),
            node,
            pods,
            uplink,
            store: Arc::new(Store::new(&settings.bitstream_dir)),
            delivery,
            between_tenants: settings.between_tenants,
            under_way: Mutex::default(),
            tasks: TaskTracker::new(),
            outcomes: metrics.add("agent_container_starts", "Kubelet's requests to start a container, by outcome"),
        }
    }

    /// The error is for the pod's events.
    pub async fn prepare(self: &Arc<Self>, resource: &str, ids: &[String]) -> Result<()> {
        let waited = async { anyhow::Ok(timeout(REPLY_TIMEOUT, self.join(self.allocations(resource, ids)?)).await) };
        let (outcome, result) = match waited.await {
            Ok(Ok(Ok(()))) => ("ready", Ok(())),
            Ok(Ok(Err(cause))) => ("refused", Err(anyhow!(cause))),
            Ok(Err(_)) => (
                "waiting",
                Err(anyhow!(
                    "the bitstream is still being fetched or the FPGA is still being programmed; the container starts when that is done"
                )),
            ),
            Err(error) => ("refused", Err(error)),
        };
        self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        result
    }

    pub async fn finish(&self) {
        self.tasks.close();
        if timeout(FINISH_TIMEOUT, self.tasks.wait()).await.is_err() {
            warn!("exiting during a load, which the next agent will repeat");
        }
    }

    /// Sorted by device ID.
    fn allocations(&self, resource: &str, ids: &[String]) -> Result<Vec<Allocation>> {
        let mut held = self.node.ledger().allocations;
        held.retain(|id, allocation| ids.contains(id) && allocation.device.resource == resource);
        match ids.iter().find(|id| !held.contains_key(*id)) {
            Some(id) => bail!("the agent has no record of handing out device {id} as {resource}; delete the pod"),
            None => Ok(held.into_values().collect()),
        }
    }

    fn join(self: &Arc<Self>, allocations: Vec<Allocation>) -> Preparation {
        let serials: Vec<_> = allocations.iter().map(|allocation| allocation.serial).collect();
        let mut under_way = self.under_way.lock();
        let preparation = under_way.entry(serials.clone()).or_insert_with(|| {
            let this = self.clone();
            let task = self.tasks.spawn(async move {
                let result = this.run(&allocations).await.map_err(|error| describe(&error));
                if let Err(cause) = &result {
                    let devices: Vec<_> = allocations.iter().map(|allocation| &*allocation.device.id).collect();
                    warn!(devices = devices.join(","), cause, "refused to start a container");
                }
                this.under_way.lock().remove(&serials);
                result
            });
            task.map(|joined| joined.map_err(|error| error.to_string()).flatten()).boxed().shared()
        });
        preparation.clone()
    }

    async fn run(&self, allocations: &[Allocation]) -> Result<()> {
        let _locks = self.lock_ports(allocations).await;
        // Read again, since an earlier preparation may have changed them while this one waited.
        let allocations = &self.update(allocations, |_, _| ())?;
        let cards = self.verified_cards(allocations).await?;
        let bitstreams = self.entitle(allocations, &cards).await?;
        // A download may have taken long.
        let (allocations, cards) = (self.update(allocations, |_, _| ())?, self.verified_cards(allocations).await?);
        let ready =
            allocations.iter().zip(&cards).map(|(allocation, card)| self.make_ready(allocation, card, &bitstreams));
        // Not cut short by the first failure: a load that has begun must be seen through and recorded.
        join_all(ready).await.into_iter().collect()
    }

    /// Changes allocations, provided that none has passed to another container. Returns them as they then are.
    fn update(&self, allocations: &[Allocation], change: impl Fn(usize, &mut Allocation)) -> Result<Vec<Allocation>> {
        self.node.amend(|ledger| {
            let update = |(index, Allocation { device, serial, .. }): (usize, &Allocation)| {
                let current = ledger.current(&device.id, *serial);
                let current =
                    current.with_context(|| format!("device {} has passed to another container", device.id))?;
                change(index, current);
                Ok(current.clone())
            };
            allocations.iter().enumerate().map(update).collect()
        })
    }

    async fn make_ready(&self, allocation: &Allocation, card: &Card, bitstreams: &Bitstreams) -> Result<()> {
        let is_new_holder = !allocation.cleared;
        self.node.distrust_images(&allocation.device)?;
        for &port in allocation.device.ports.iter().filter(|_| allocation.device.mode.is_some()) {
            if is_new_holder && self.between_tenants != BetweenTenants::Driver {
                self.reset(card, port).await?;
            }
            if let Some((grant, bitstream)) = allocation.grant.and_then(|grant| bitstreams.get_key_value(&grant)) {
                let force_reload = is_new_holder && self.between_tenants == BetweenTenants::Reload;
                self.loader
                    .load(card, port, bitstream, LoadOptions { force_reload, from_tenant: grant.digest.is_some() })
                    .await?;
            }
        }
        self.update(std::slice::from_ref(allocation), |_, allocation| allocation.cleared = true).map(drop)
    }
}
