//! Keeps the objects of every FpgaApplication as they are rendered.
//!
//! Watches only say when to look. Each pass reads the API server afresh, so nothing is created or pruned on the word
//! of a stale cache, and an application that cannot be decoded troubles no other.

mod eviction;
mod objects;
mod pass;
mod policy;
mod status;

use std::{collections::BTreeSet, future::ready, sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use gatefold_crds::{FpgaApplication, FpgaPool, application::APPLICATION_LABEL};
use gatefold_service::{client::describe, daemon::Daemon, metrics::Counters, probes::Heartbeat};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use kube::{
    Api, Client, ResourceExt,
    core::PartialObjectMeta,
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        watcher::{self, Event, watcher},
    },
};
use tokio::sync::Mutex;
use tracing::warn;

use self::{eviction::Evictor, pass::Pass};

const WORKERS: u16 = 4;
/// Several times the longest that the calls for one object can take.
const STUCK_AFTER: Duration = Duration::from_secs(180);
const RETRY_CALLS_AFTER: Duration = Duration::from_secs(2);
/// No watch tells when a foreign object goes, or when a quota is raised.
const RETRY_FAILURES_AFTER: Duration = Duration::from_secs(10);
/// Shorter than the client's read timeout.
const WATCH_SECONDS: u32 = 10;

#[derive(Debug, clap::Args)]
#[group(id = "applications")]
pub struct Settings {
    /// Reconcile FpgaApplications. This needs the right to write Deployments in every namespace
    #[arg(long, env = "GATEFOLD_ENABLE_APPLICATIONS", value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    enable_applications: bool,
    /// Act only on applications whose author this ValidatingAdmissionPolicy has checked
    #[arg(long, env = "GATEFOLD_APPLICATION_POLICY", value_name = "NAME")]
    application_policy: Option<String>,
}

/// Does nothing unless applications are enabled.
pub struct Applications(Option<(Arc<Workers>, Evictor)>);

struct Workers {
    client: Client,
    policy: Option<String>,
    /// A pass holds one for as long as it runs.
    heartbeats: Vec<Mutex<Heartbeat>>,
    outcomes: Counters<1>,
}

impl Applications {
    pub fn new(client: Client, settings: &Settings, daemon: &Daemon) -> Self {
        if !settings.enable_applications {
            return Self(None);
        }
        let policy = settings.application_policy.clone();
        if policy.is_none() {
            warn!("without --application-policy, whoever may write an FpgaApplication may run pods in its namespace");
        }
        let heartbeat = |worker| daemon.probes.heartbeat(format!("application reconciler {worker}"), STUCK_AFTER);
        let heartbeats = (0..WORKERS).map(heartbeat).map(Mutex::new).collect();
        let outcomes =
            daemon.metrics.add("controller_application_reconciles", "Reconciliations of applications, by outcome");
        let evictor = Evictor::new(client.clone(), daemon);
        Self(Some((Arc::new(Workers { client, policy, heartbeats, outcomes }), evictor)))
    }

    /// Reconciles until it is dropped, which also cancels the passes that are under way.
    pub async fn run(&self) {
        if let Some((workers, evictor)) = &self.0 {
            tokio::join!(workers.clone().run(), evictor.run());
        }
    }
}

impl Workers {
    async fn run(self: Arc<Self>) {
        let client = || self.client.clone();
        let owned = || watch_config().labels(APPLICATION_LABEL);
        let mut controller = Controller::<PartialObjectMeta<FpgaApplication>>::new(Api::all(client()), watch_config())
            .with_config(controller::Config::default().concurrency(WORKERS).debounce(Duration::from_millis(50)))
            .owns::<PartialObjectMeta<Deployment>>(Api::all(client()), owned())
            .owns::<PartialObjectMeta<Service>>(Api::all(client()), owned())
            .owns::<PartialObjectMeta<ConfigMap>>(Api::all(client()), owned())
            .reconcile_all_on(pools_come_or_go(client()));
        if let Some(name) = &self.policy {
            controller = controller.reconcile_all_on(policy::changes(client(), name));
        }
        let passes = controller.run(Self::reconcile, |_, _, _| Action::requeue(RETRY_CALLS_AFTER), self);
        passes
            .for_each(async |outcome| {
                if let Err(controller::Error::QueueError(error)) = outcome {
                    warn!(error = describe(&error.into()), "cannot watch applications or their objects");
                }
            })
            .await;
    }

    async fn reconcile(seen: Arc<PartialObjectMeta<FpgaApplication>>, this: Arc<Self>) -> kube::Result<Action> {
        let Some(heartbeat) = this.heartbeats.iter().find_map(|heartbeat| heartbeat.try_lock().ok()) else {
            return Ok(Action::requeue(RETRY_CALLS_AFTER));
        };
        let (namespace, name) = (seen.namespace().unwrap_or_default(), seen.name_any());
        let (client, policy) = (&this.client, this.policy.as_deref());
        let pass = Pass { client, policy, heartbeat: &heartbeat, namespace: &namespace, name: &name };
        let result = heartbeat.during(pass.run()).await;
        this.outcomes.get_or_create(&[("outcome", if result.is_ok() { "success" } else { "error" })]).inc();
        result.inspect_err(|error| warn!(namespace, name, %error, "cannot reconcile an application"))
    }
}

fn watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_SECONDS)
}

/// A pool's status changes often, and only its existence matters to an application.
fn pools_come_or_go(client: Client) -> impl Stream<Item = ()> + Send {
    let mut known = BTreeSet::new();
    let events = watcher(Api::<PartialObjectMeta<FpgaPool>>::all(client), watch_config()).default_backoff();
    events.filter_map(move |event| {
        let matters = match event {
            Ok(Event::Init) => {
                known.clear();
                false
            }
            Ok(Event::InitApply(pool)) => {
                known.insert(pool.name_any());
                false
            }
            Ok(Event::InitDone) => true,
            Ok(Event::Apply(pool)) => known.insert(pool.name_any()),
            Ok(Event::Delete(pool)) => known.remove(&pool.name_any()),
            Err(error) => {
                warn!(%error, "cannot watch the pools of applications");
                false
            }
        };
        ready(matters.then_some(()))
    })
}
