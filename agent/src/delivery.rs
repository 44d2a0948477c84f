//! Brings bitstreams from registries into the node's cache: for a container, or ahead of any for the node's pool.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use gatefold_bitstream::cache::{Cache, Cached};
use gatefold_model::{id::Digest, ledger::Holder};
use gatefold_service::{backoff::Backoff, client::describe, metrics::Metrics, watch::send_if_different};
use prometheus_client::metrics::histogram::exponential_buckets;
use tokio::time::timeout;
use tracing::warn;

use crate::{node::Node, settings::Settings, uplink::Uplink};

const MAX_CONCURRENT_PREFETCHES: usize = 4;

pub struct Delivery {
    cache: Cache,
    node: Arc<Node>,
    uplink: Uplink,
}

impl Delivery {
    pub fn new(settings: &Settings, node: Arc<Node>, uplink: Uplink, metrics: &Metrics) -> Result<Self> {
        let cache = Cache::open(settings.state_dir.join("cache"), settings.cache_size)?;
        let [entries, bytes, hits, misses] = [(); 4].map(|()| cache.clone());
        metrics.observe_one("agent_cache_entries", "Bitstreams in the cache", move || entries.stats().entries as f64);
        metrics.observe_one("agent_cache_bytes", "The size of the cache", move || bytes.stats().bytes as f64);
        metrics.observe_count("agent_cache_hits", "Bitstreams that needed no download", move || hits.stats().hits);
        metrics.observe_count("agent_cache_misses", "Bitstreams that needed a download", move || misses.stats().misses);
        let buckets = exponential_buckets(0.125, 2.0, 12);
        let durations = metrics.histogram("agent_pull_duration_seconds", "The time to download a bitstream", buckets);
        cache.observe_pulls(move |took| durations.observe(took.as_secs_f64()));
        Ok(Self { cache, node, uplink })
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.cache.contains(digest)
    }

    /// Reads a container's file with `read`, which must give the digest of what it read.
    ///
    /// A file that has rotted on the disk is fetched once more.
    pub async fn read<T: Send + 'static>(
        &self,
        digest: Digest,
        holder: Option<&Holder>,
        read: fn(&Cached) -> Result<(Digest, T), gatefold_bitstream::Error>,
    ) -> Result<(Cached, T)> {
        let mut cause = String::new();
        for _ in 0..2 {
            let cached = self.fetch_for_container(digest, holder).await?;
            match tokio::task::spawn_blocking(move || (read(&cached), cached)).await? {
                (Ok((found, value)), cached) if found == digest => return Ok((cached, value)),
                (Ok((found, _)), _) => cause = format!("its digest is {found}"),
                (Err(error), _) => cause = error.to_string(),
            }
            warn!(%digest, cause, "discarding a cached bitstream");
            self.cache.discard(digest);
        }
        anyhow::bail!("the cached copy of bitstream {digest} cannot be used: {cause}")
    }

    async fn fetch_for_container(&self, digest: Digest, holder: Option<&Holder>) -> Result<Cached> {
        self.keep(true);
        let result = match self.fetch(digest, holder).await {
            // A pod that waits matters more than files that none has asked for yet.
            Err(error) if error.reason() == "Storage" => {
                self.keep(false);
                self.fetch(digest, holder).await
            }
            result => result,
        };
        self.note_prefetched();
        result.with_context(|| format!("cannot fetch bitstream {digest}"))
    }

    async fn fetch(&self, digest: Digest, holder: Option<&Holder>) -> Result<Cached, gatefold_bitstream::cache::Error> {
        let (uplink, holder) = (self.uplink.clone(), holder.cloned());
        let source = async move { uplink.source(digest, holder).await.map_err(|error| describe(&error)) };
        self.cache.get(digest, source).await
    }

    /// Shields what containers need for a restart from eviction, and perhaps what the pool is to have.
    fn keep(&self, with_prefetched: bool) {
        let allocations = self.node.ledger().allocations.into_values();
        let mut kept: BTreeSet<_> = allocations
            .flat_map(|held| held.xclbins.into_values().chain(held.grant.and_then(|grant| grant.digest)))
            .collect();
        kept.extend(self.node.to_prefetch.borrow().iter().filter(|_| with_prefetched));
        self.cache.keep(kept);
    }

    fn note_prefetched(&self) {
        let present = self.node.to_prefetch.borrow().iter().copied().filter(|digest| self.has(*digest)).collect();
        send_if_different(&self.node.prefetched, present);
    }

    pub async fn prefetch(&self) {
        let mut wanted = self.node.to_prefetch.subscribe();
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
        loop {
            self.keep(true);
            self.note_prefetched();
            let missing: Vec<_> =
                wanted.borrow_and_update().iter().copied().filter(|digest| !self.has(*digest)).collect();
            let round = async {
                let fetch = |digest| async move {
                    self.keep(true);
                    if let Err(error) = self.fetch(digest, None).await {
                        warn!(%digest, %error, "cannot fetch a bitstream ahead");
                    }
                    self.note_prefetched();
                };
                stream::iter(missing).for_each_concurrent(MAX_CONCURRENT_PREFETCHES, fetch).await;
            };
            // A download outlives its caller, so a new list can start a new round at any time.
            let is_new_list = tokio::select! {
                _ = wanted.changed() => true,
                () = round => false,
            };
            if is_new_list || timeout(backoff.delay(), wanted.changed()).await.is_ok() {
                backoff.reset();
            }
        }
    }
}
