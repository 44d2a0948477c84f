//! The leader's work: making statuses and labels say what is so. Nothing is written that is already right.

mod mapping_status;
mod node;
mod queue;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use gatefold_model::{declaration::Kind, mode::Mode};
use gatefold_service::{client::describe, daemon::Daemon, metrics::Counters, probes::Heartbeat};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::warn;

pub use self::queue::Queue;
use crate::state::{State, mappings::Key};

const WORKERS: usize = 8;
/// Several times the longest that a job's calls can take, so an unreachable API server is not mistaken for a hang.
const STUCK_AFTER: Duration = Duration::from_secs(180);
pub const FIELD_MANAGER: &str = "gatefold-controller";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    MappingStatus(Kind, Key),
    /// The number of devices of this resource and mode has changed.
    DevicesChanged(String, Option<Mode>),
    Node(String),
}

pub struct Reconciler {
    client: Client,
    state: Arc<State>,
    heartbeats: Vec<Heartbeat>,
    outcomes: Counters<1>,
}

impl Reconciler {
    pub fn new(client: Client, state: Arc<State>, daemon: &Daemon) -> Self {
        let queue = state.queue.clone();
        daemon
            .metrics
            .observe_one("controller_queue_length", "Objects waiting to be reconciled", move || queue.len() as f64);
        let heartbeats =
            (0..WORKERS).map(|worker| daemon.probes.heartbeat(format!("reconciler {worker}"), STUCK_AFTER));
        let outcomes = daemon.metrics.add("controller_reconciles", "Reconciliations, by outcome");
        Self { client, state, heartbeats: heartbeats.collect(), outcomes }
    }

    /// Reconciles until it is dropped.
    pub async fn run(&self) {
        // Or else statuses could be written from half a picture.
        self.state.catch_up().await;
        let queue = &self.state.queue;
        let _open = queue.open();
        queue.extend(self.state.mappings.read().all_jobs());
        queue.extend(self.state.fleet.names().into_iter().map(Job::Node));
        join_all(self.heartbeats.iter().map(|heartbeat| self.work(heartbeat))).await;
    }

    async fn work(&self, heartbeat: &Heartbeat) {
        loop {
            let Some(job) = self.state.queue.next(Duration::from_secs(10)).await else { continue };
            let result = heartbeat.during(self.reconcile(&job)).await;
            self.outcomes.get_or_create(&[("outcome", if result.is_ok() { "success" } else { "error" })]).inc();
            if let Err(error) = &result {
                warn!(?job, error = describe(error), "cannot reconcile");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            self.state.queue.finish(job, result.is_ok());
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn reconcile(&self, job: &Job) -> Result<()> {
        match job {
            Job::MappingStatus(kind, key) => mapping_status::reconcile(&self.client, &self.state, *kind, key).await,
            Job::Node(name) => node::reconcile(&self.client, &self.state, name).await,
            Job::DevicesChanged(resource, mode) => {
                let tables = self.state.mappings.read();
                self.state.queue.extend(tables.served_by(resource, *mode).iter().flat_map(|key| tables.jobs_for(key)));
                Ok(())
            }
        }
    }
}

/// The object whose status is to be written, as it was last seen.
struct Subject<'a> {
    resource: ApiResource,
    namespace: Option<&'a str>,
    name: &'a str,
    resource_version: Option<&'a str>,
}

/// Replaces a status, unless it is right already. The write is conditional, so a deposed leader's is refused.
async fn write_status<S: Serialize + PartialEq>(client: &Client, subject: Subject<'_>, old: &S, new: &S) -> Result<()> {
    if old == new {
        return Ok(());
    }
    let mut status = json!(new);
    for field in json!(old).as_object().into_iter().flat_map(|fields| fields.keys()) {
        status[field] = status.get(field).cloned().unwrap_or(Value::Null);
    }
    let api: Api<DynamicObject> = match subject.namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &subject.resource),
        None => Api::all_with(client.clone(), &subject.resource),
    };
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": subject.resource_version}, "status": status}));
    unless_overtaken(api.patch_status(subject.name, &patch_params(), &patch).await)
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() }
}

/// An object that has changed or gone since it was seen is no failure: its watch brings the next job.
fn unless_overtaken<T>(result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(()),
        result => Ok(result.map(drop)?),
    }
}
