//! What this replica knows of the cluster.

pub mod afresh;
pub mod fleet;
pub mod mappings;
pub mod nodes;
pub mod pools;
pub mod tables;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use gatefold_crds::{AcceleratorFunction, Bitstream, FpgaAlias, FpgaRegion, Mapping};
use gatefold_service::daemon::Daemon;
use kube::{Api, Client};
use tokio::sync::watch;

use self::{
    fleet::Fleet,
    mappings::Mappings,
    nodes::NodeFacts,
    pools::{Pool, Pools},
};
use crate::{
    feed::{Event, Feed, Object, Progress},
    reconcile::Queue,
};

/// A replica that has not heard from the API server for this long stops serving.
const CUT_OFF_AFTER: Duration = Duration::from_secs(30);

pub struct State {
    pub mappings: Arc<Mappings>,
    pub fleet: Arc<Fleet>,
    pub pools: Arc<Pools>,
    pub queue: Arc<Queue>,
    feeds: Vec<(String, Arc<Progress>)>,
    serving: watch::Sender<bool>,
}

struct Feeds {
    client: Client,
    progress: Vec<(String, Arc<Progress>)>,
    tasks: Vec<BoxFuture<'static, ()>>,
}

impl Feeds {
    fn add<K: Object + Sync, T: Send + 'static, S: Send + Sync + 'static>(
        &mut self,
        digest: fn(K) -> T,
        store: &Arc<S>,
        update: fn(&S, Event<T>),
    ) {
        let store = store.clone();
        let feed = Feed::new(Api::all(self.client.clone()), digest, move |event| update(&store, event));
        self.progress.push((K::plural(&()).into_owned(), feed.progress()));
        self.tasks.push(feed.run().boxed());
    }

    fn add_mappings<K: Object + Mapping + Sync>(&mut self, mappings: &Arc<Mappings>) {
        self.add(tables::Entry::of::<K>, mappings, |mappings, event| mappings.update(K::KIND, event));
    }
}

impl State {
    /// The state stays current for as long as the future is polled.
    pub fn watch(client: &Client, daemon: &Daemon) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let queue = Arc::new(Queue::default());
        let (mappings, fleet) = (Arc::new(Mappings::new(queue.clone())), Arc::new(Fleet::new(queue.clone())));
        let pools = Arc::new(Pools::new(queue.clone()));
        let mut feeds = Feeds { client: client.clone(), progress: Vec::new(), tasks: Vec::new() };
        feeds.add_mappings::<AcceleratorFunction>(&mappings);
        feeds.add_mappings::<FpgaRegion>(&mappings);
        feeds.add_mappings::<Bitstream>(&mappings);
        feeds.add_mappings::<FpgaAlias>(&mappings);
        feeds.add(tables::catalog, &mappings, Mappings::update_catalogs);
        feeds.add(tables::binding, &mappings, Mappings::update_bindings);
        feeds.add(NodeFacts::of, &fleet, Fleet::update_nodes);
        feeds.add(fleet::inventory, &fleet, Fleet::update_inventories);
        feeds.add(Pool::of, &pools, Pools::update);

        let state =
            Arc::new(Self { mappings, fleet, pools, queue, feeds: feeds.progress, serving: watch::Sender::new(false) });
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
