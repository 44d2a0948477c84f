//! What this replica knows of the cluster.

pub mod fleet;
pub mod mappings;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use gatefold_crds::{AcceleratorFunction, FpgaRegion, Mapping};
use gatefold_service::daemon::Daemon;
use kube::{Api, Client};
use tokio::sync::watch;

use self::{fleet::Fleet, mappings::Mappings};
use crate::{
    feed::{Event, Feed, Object, Progress},
    reconcile::Queue,
};

/// A replica that has not heard from the API server for this long stops serving.
const CUT_OFF_AFTER: Duration = Duration::from_secs(30);

pub struct State {
    pub mappings: Arc<Mappings>,
    pub fleet: Arc<Fleet>,
    pub queue: Arc<Queue>,
    feeds: Vec<(String, Arc<Progress>)>,
    serving: watch::Sender<bool>,
}

#[derive(Default)]
struct Feeds {
    progress: Vec<(String, Arc<Progress>)>,
    tasks: Vec<BoxFuture<'static, ()>>,
}

impl Feeds {
    fn add<K: Object + Sync, T: Send + 'static>(
        &mut self,
        client: &Client,
        digest: fn(K) -> T,
        deliver: impl Fn(Event<T>) + Send + Sync + 'static,
    ) {
        let feed = Feed::new(Api::all(client.clone()), digest, deliver);
        self.progress.push((K::plural(&()).into_owned(), feed.progress()));
        self.tasks.push(feed.run().boxed());
    }

    fn add_mappings<K: Object + Mapping + Sync>(&mut self, client: &Client, mappings: &Arc<Mappings>) {
        let mappings = mappings.clone();
        self.add(client, mappings::Entry::of::<K>, move |event| mappings.update(K::KIND, event));
    }
}

impl State {
    /// The state stays current for as long as the future is polled.
    pub fn watch(client: &Client, daemon: &Daemon) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let queue = Arc::new(Queue::default());
        let (mappings, fleet) = (Arc::new(Mappings::new(queue.clone())), Arc::new(Fleet::new(queue.clone())));
        let mut feeds = Feeds::default();
        feeds.add_mappings::<AcceleratorFunction>(client, &mappings);
        feeds.add_mappings::<FpgaRegion>(client, &mappings);
        let (for_nodes, for_inventories) = (fleet.clone(), fleet.clone());
        feeds.add(client, fleet::node, move |event| for_nodes.update_nodes(event));
        feeds.add(client, fleet::inventory, move |event| for_inventories.update_inventories(event));

        let state =
            Arc::new(Self { mappings, fleet, queue, feeds: feeds.progress, serving: watch::Sender::new(false) });
        let probed = state.clone();
        daemon.probes.ready_unless(move || probed.obstacle());
        let observed = state.mappings.clone();
        daemon
            .metrics
            .observe_one("controller_mappings", "Mappings in the table", move || observed.read().all.len() as f64);
        feeds.tasks.push(state.clone().end_streams_when_unfit(daemon.clone()).boxed());
        (state, join_all(feeds.tasks).map(drop))
    }

    /// Why this replica should not be relied on.
    pub fn obstacle(&self) -> Option<String> {
        self.feeds.iter().find_map(|(kind, progress)| match progress.silence() {
            None => Some(format!("{kind} have not been listed yet")),
            Some(silence) if silence > CUT_OFF_AFTER => {
                Some(format!("the API server has said nothing about {kind} for over {CUT_OFF_AFTER:?}"))
            }
            Some(_) => None,
        })
    }

    /// Returns once this replica knows everything that any replica knew before the call.
    pub async fn catch_up(&self) {
        join_all(self.feeds.iter().map(|(_, progress)| progress.catch_up())).await;
    }

    /// Returns when streams should end, because this replica is cut off or shutting down.
    pub async fn unfit(&self) {
        let mut serving = self.serving.subscribe();
        while serving.changed().await.is_ok() && *serving.borrow_and_update() {}
    }

    async fn end_streams_when_unfit(self: Arc<Self>, daemon: Daemon) {
        let heartbeat = daemon.probes.heartbeat("the task that watches the API server", Duration::from_secs(120));
        loop {
            heartbeat.beat();
            let fit = self.obstacle().is_none() && !daemon.shutdown.is_cancelled();
            // An unfit replica repeats itself, for the sake of streams that began just as it became so.
            self.serving.send_if_modified(|serving| std::mem::replace(serving, fit) != fit || !fit);
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
