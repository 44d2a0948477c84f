//! Lists and watches one kind.
//!
//! kube's watcher would do, but for two needs: to know when the API server was last heard from, and to catch up with
//! it on demand.

use std::{fmt::Debug, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use gatefold_service::{backoff::Backoff, client::describe};
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::warn;

/// The server ends each watch after this long, which proves that the connection is alive.
const WATCH_SECONDS: u32 = 10;
/// No call to the API server is silent for longer than this.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(15);
const PAGE_SIZE: u32 = 500;

pub trait Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Object for K {}

pub enum Event<T> {
    /// Everything that exists. Whatever else the receiver knows of is gone.
    Listed(Vec<T>),
    Changed(T),
    Deleted(T),
}

/// How far a feed has come.
#[derive(Default)]
pub struct Progress {
    last_heard: Mutex<Option<Instant>>,
    /// Requests to catch up are numbered, and one round serves all that came before it began.
    requested: watch::Sender<u64>,
    served: watch::Sender<u64>,
}

impl Progress {
    /// `None` until the first list is complete.
    pub fn silence(&self) -> Option<Duration> {
        self.last_heard.lock().map(|heard| heard.elapsed())
    }

    /// Returns once the feed has delivered every change made before this call.
    pub async fn catch_up(&self) {
        let mut ticket = 0;
        self.requested.send_modify(|requested| {
            *requested += 1;
            ticket = *requested;
        });
        let _ = self.served.subscribe().wait_for(|served| *served >= ticket).await;
    }

    fn heard(&self) {
        *self.last_heard.lock() = Some(Instant::now());
    }
}

/// Reads every object, a page at a time, and keeps only what `digest` makes of each. Also gives the list's version.
pub async fn list<K: Object, T>(
    api: &Api<K>,
    mut params: ListParams,
    digest: impl Fn(K) -> T,
) -> kube::Result<(Vec<T>, String)> {
    let mut items = Vec::new();
    params.limit = Some(PAGE_SIZE);
    loop {
        let page = api.list(&params).await?;
        items.extend(page.items.into_iter().map(&digest));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok((items, page.metadata.resource_version.unwrap_or_default()));
        }
    }
}

pub struct Feed<K, T> {
    api: Api<K>,
    digest: fn(K) -> T,
    deliver: Box<dyn Fn(Event<T>) + Send + Sync>,
    progress: Arc<Progress>,
    /// The resource version that everything delivered adds up to. `None` calls for a list.
    version: Option<String>,
}

impl<K: Object, T> Feed<K, T> {
    pub fn new(api: Api<K>, digest: fn(K) -> T, deliver: impl Fn(Event<T>) + Send + Sync + 'static) -> Self {
        Self { api, digest, deliver: Box::new(deliver), progress: Arc::default(), version: None }
    }

    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    pub async fn run(mut self) {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(4));
        loop {
            match self.step().await {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    if error.downcast_ref().is_some_and(needs_list) {
                        self.version = None;
                    }
                    warn!(error = describe(&error), "cannot watch {}", K::plural(&()));
                    backoff.wait().await;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<()> {
        let progress = self.progress.clone();
        let mut requests = progress.requested.subscribe();
        let ticket = *requests.borrow_and_update();
        if self.version.is_none() {
            let (items, version) = list(&self.api, ListParams::default(), self.digest).await?;
            (self.deliver)(Event::Listed(items));
            self.version = Some(version);
            progress.heard();
        } else if ticket > *progress.served.borrow() {
            self.catch_up().await?;
        } else {
            return tokio::select! {
                watched = self.watch(WATCH_SECONDS, None) => watched.map(drop),
                _ = requests.changed() => Ok(()),
            };
        }
        progress.served.send_replace(ticket);
        Ok(())
    }

    /// A list's version counts changes to every kind, so a watch may never reach it. But the list brings the server's
    /// cache up to date, and a watch that then stays quiet for a second has nothing left to deliver.
    async fn catch_up(&mut self) -> Result<()> {
        let latest = self.api.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
        let latest = number(latest.as_deref());
        if latest < number(self.version.as_deref()) {
            self.version = None;
            bail!("the API server has gone back to an earlier version, as after a restore");
        }
        while !self.has_reached(latest) && self.watch(1, latest).await? > 0 {}
        Ok(())
    }

    fn has_reached(&self, goal: Option<u64>) -> bool {
        goal.is_some() && number(self.version.as_deref()) >= goal
    }

    /// Watches for `seconds`, or until `goal` is reached. Returns the number of changes.
    async fn watch(&mut self, seconds: u32, goal: Option<u64>) -> Result<usize> {
        let long_enough = Instant::now() + Duration::from_millis(900);
        let (api, version) = (self.api.clone(), self.version.clone().unwrap_or_default());
        let mut events = pin!(api.watch(&WatchParams::default().timeout(seconds), &version).await?);
        let mut changes = 0;
        while let Some(event) = events.try_next().await? {
            let (object, event): (K, fn(T) -> Event<T>) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, Event::Changed),
                WatchEvent::Deleted(object) => (object, Event::Deleted),
                WatchEvent::Bookmark(bookmark) => {
                    self.version = Some(bookmark.metadata.resource_version);
                    continue;
                }
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            };
            self.version = Some(object.meta().resource_version.clone().context("an object came without a version")?);
            (self.deliver)(event((self.digest)(object)));
            self.progress.heard();
            changes += 1;
            if self.has_reached(goal) {
                return Ok(changes);
            }
        }
        if changes == 0 && Instant::now() < long_enough {
            sleep_until(long_enough).await;
            bail!("the watch ended as soon as it began");
        }
        self.progress.heard();
        Ok(changes)
    }
}

fn number(version: Option<&str>) -> Option<u64> {
    version?.parse().ok()
}

/// Whether watching from the same version would only fail again: it has expired, or is ahead of the server.
fn needs_list(error: &kube::Error) -> bool {
    match error {
        kube::Error::Api(status) => matches!(status.code, 410 | 504),
        kube::Error::SerdeError(_) => true,
        _ => false,
    }
}
