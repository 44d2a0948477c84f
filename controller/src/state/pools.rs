//! The pools.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use gatefold_crds::{FpgaPool, FpgaPoolSpec, FpgaPoolStatus, POOL_LABEL};
use gatefold_model::mode::Mode;
use gatefold_service::watch::send_if_different;
use kube::{Resource, ResourceExt, core::DeserializeGuard};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{nodes::NodeFacts, tables::Revision};
use crate::{
    feed::Event,
    reconcile::{Job, Queue},
};

pub struct Pool {
    pub name: String,
    /// Seconds since the epoch.
    pub created: i64,
    /// `None` if the object cannot be read. Its members then stay as they are.
    pub spec: Option<FpgaPoolSpec>,
    pub revision: Revision,
    pub status: FpgaPoolStatus,
    named: HashSet<String>,
}

impl Pool {
    pub fn of(object: DeserializeGuard<FpgaPool>) -> Arc<Self> {
        let (name, revision) = (object.name_any(), Revision::of(object.meta()));
        let created = object.creation_timestamp().map_or(0, |time| time.0.as_second());
        let (spec, status) = object.0.map_or((None, None), |pool| (Some(pool.spec), pool.status));
        let named = spec.iter().flat_map(|spec| spec.nodes.clone()).collect();
        Arc::new(Self { name, created, spec, revision, status: status.unwrap_or_default(), named })
    }

    pub fn wants(&self, name: &str, node: &NodeFacts) -> bool {
        let selector = self.spec.as_ref().and_then(|spec| spec.selector.as_ref());
        self.named.contains(name)
            || selector.is_some_and(|selector| {
                // Or else the label that a pool sets could undo the reason for setting it.
                let mut labels = node.labels.clone();
                labels.remove(POOL_LABEL);
                selector.matches(&labels)
            })
    }
}

pub type ByName = BTreeMap<String, Arc<Pool>>;

pub struct Pools {
    /// Apart from the rest, so that a pool's status changes without waking every agent's stream.
    pub modes: watch::Sender<BTreeMap<String, Mode>>,
    by_name: Mutex<ByName>,
    queue: Arc<Queue>,
}

impl Pools {
    pub fn new(queue: Arc<Queue>) -> Self {
        Self { modes: Default::default(), by_name: Mutex::default(), queue }
    }

    pub fn all(&self) -> ByName {
        self.by_name.lock().clone()
    }

    pub fn update(&self, event: Event<Arc<Pool>>) {
        let old = self.all();
        let mut new = old.clone();
        match event {
            Event::Listed(pools) => new = pools.into_iter().map(|pool| (pool.name.clone(), pool)).collect(),
            Event::Changed(pool) => drop(new.insert(pool.name.clone(), pool)),
            Event::Deleted(pool) => drop(new.remove(&pool.name)),
        }
        let specs =
            |pools: &ByName| pools.values().map(|pool| (pool.name.clone(), pool.spec.clone())).collect::<Vec<_>>();
        let members_may_change = specs(&old) != specs(&new);
        let modes = new.values().filter_map(|pool| Some((pool.name.clone(), pool.spec.as_ref()?.mode?))).collect();
        *self.by_name.lock() = new;
        send_if_different(&self.modes, modes);
        self.queue.extend(members_may_change.then_some(Job::AllNodes).into_iter().chain([Job::Pools]));
    }
}
