//! One task for each `Bitstream`, which follows its tag and reads the file that it names.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use gatefold_bitstream::{
    Description,
    registry::{self, Artifact, Registry},
};
use gatefold_crds::{Bitstream, Superseded, Version};
use gatefold_model::{declaration::Kind, id::Digest};
use gatefold_service::{backoff::Backoff, metrics::Metrics};
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{FETCHED, history};
use crate::{
    reconcile::Job,
    registry_access::{self, Failure},
    state::{State, tables::Key},
};

/// Each download is a temporary file of up to 512 MiB. A namespace, and a registry within it, has only a share.
const MAX_DOWNLOADS: usize = 8;
const MAX_DOWNLOADS_PER_NAMESPACE: usize = 3;
const MAX_DOWNLOADS_PER_REGISTRY: usize = 2;
const HISTORY_INTERVAL: Duration = Duration::from_secs(30);

/// What came of reading files, so that neither a good nor a bad one is downloaded twice.
type Verdicts = HashMap<Digest, Result<Version, Failure>>;

#[derive(Clone, Default)]
pub struct Findings {
    /// `None` until the first attempt has ended.
    pub latest: Option<Result<Version, Failure>>,
    pub unused: Vec<Superseded>,
}

struct Pull {
    /// The UID and generation that the task is for.
    subject: (Option<String>, Option<i64>),
    findings: Arc<Mutex<Findings>>,
    _task: AbortOnDropHandle<()>,
}

pub struct Pulls {
    puller: Arc<Puller>,
    running: Mutex<HashMap<Key, Pull>>,
}

/// Stops every task when it is dropped.
pub struct Term<'a>(&'a Pulls);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.running.lock().clear();
    }
}

impl Pulls {
    pub fn new(client: &Client, state: &Arc<State>, metrics: &Metrics) -> Self {
        export(metrics, state.clone());
        let buckets = exponential_buckets(0.125, 2.0, 12);
        let puller = Puller {
            client: client.clone(),
            state: state.clone(),
            downloads: Semaphore::new(MAX_DOWNLOADS),
            shares: Mutex::default(),
            durations: metrics.histogram(
                "controller_pull_duration_seconds",
                "The time to download a bitstream",
                buckets,
            ),
        };
        Self { puller: Arc::new(puller), running: Mutex::default() }
    }

    pub fn term(&self) -> Term<'_> {
        Term(self)
    }

    pub fn stop(&self, key: &Key) {
        self.running.lock().remove(key);
    }

    /// What is known about this generation of the object. Starts a task for it if there is none.
    pub fn findings(&self, key: &Key, bitstream: &Arc<Bitstream>) -> Findings {
        let subject = (bitstream.metadata.uid.clone(), bitstream.metadata.generation);
        let mut running = self.running.lock();
        if let Some(pull) = running.get(key).filter(|pull| pull.subject == subject) {
            return pull.findings.lock().clone();
        }
        let findings = Arc::<Mutex<Findings>>::default();
        let task = tokio::spawn(self.puller.clone().run(key.clone(), bitstream.clone(), findings.clone()));
        running.insert(key.clone(), Pull { subject, findings, _task: AbortOnDropHandle::new(task) });
        Findings::default()
    }
}

struct Puller {
    client: Client,
    state: Arc<State>,
    downloads: Semaphore,
    shares: Mutex<HashMap<String, Weak<Semaphore>>>,
    durations: Histogram,
}

impl Puller {
    async fn run(self: Arc<Self>, key: Key, bitstream: Arc<Bitstream>, findings: Arc<Mutex<Findings>>) {
        let wake = || self.state.queue.extend([Job::Mapping(Kind::Bitstream, key.clone())]);
        let follow = async {
            if bitstream.spec.suspend {
                return;
            }
            let interval = humantime::parse_duration(&bitstream.spec.interval)
                .unwrap_or(Duration::from_secs(600))
                .max(Duration::from_secs(1));
            let mut backoff =
                Backoff::new(Duration::from_secs(2).min(interval), Duration::from_secs(300).min(interval));
            let mut known = bitstream.versions().map(|version| (version.digest, Ok(version.clone()))).collect();
            loop {
                let latest = self.fetch(&bitstream, &mut known).await;
                let is_final = latest.is_ok() && bitstream.spec.image.contains('@');
                let pause = match &latest {
                    Ok(_) => {
                        backoff.reset();
                        interval.mul_f64(0.9 + fastrand::f64() / 10.0)
                    }
                    Err(Failure { reason, message }) => {
                        warn!(key.namespace, key.name, reason, "cannot fetch a Bitstream: {message}");
                        backoff.delay()
                    }
                };
                findings.lock().latest = Some(latest);
                wake();
                if is_final {
                    break;
                }
                sleep(pause).await;
            }
        };
        let prune = async {
            let mut backoff = Backoff::new(HISTORY_INTERVAL, Duration::from_secs(600));
            loop {
                let stored = self.state.mappings.read().bitstreams.get(&key).cloned();
                let Some(stored) = stored.filter(|stored| stored.versions().nth(1).is_some()) else {
                    backoff.reset();
                    sleep(HISTORY_INTERVAL).await;
                    continue;
                };
                match history::unused(&self.client, &self.state, &key, &stored).await {
                    Ok(unused) => findings.lock().unused = unused,
                    Err(error) => warn!(key.namespace, key.name, %error, "cannot tell which earlier files are in use"),
                }
                wake();
                backoff.wait().await;
            }
        };
        tokio::join!(follow, prune);
    }

    /// A file is read for each object that names it. Knowing another tenant's digest must not be enough to use it.
    async fn fetch(&self, bitstream: &Bitstream, known: &mut Verdicts) -> Result<Version, Failure> {
        let reference = registry_access::reference(&bitstream.spec.image)?;
        let registry = Registry::new(
            registry_access::access(&self.client, bitstream, &bitstream.spec.access(), &reference).await?,
        )?;
        let artifact = registry.resolve(&reference).await?;
        let verdict = match known.get(&artifact.digest) {
            Some(verdict) => verdict.clone(),
            None => self.read(&registry, &artifact, &bitstream.namespace().unwrap_or_default()).await?,
        };
        *known = [(artifact.digest, verdict.clone())].into();
        let version =
            Version { resolved_image: artifact.pinned.to_string(), access: Some(bitstream.spec.access()), ..verdict? };
        version.target(&bitstream.spec).map_err(|problem| Failure::new("Invalid", problem))?;
        Ok(version)
    }

    /// The outer error is the download's, and worth another try. The inner one is the file's own.
    async fn read(
        &self,
        registry: &Registry,
        artifact: &Artifact,
        namespace: &str,
    ) -> Result<Result<Version, Failure>, Failure> {
        let of_registry = self.share(format!("{namespace}/{}", artifact.pinned.registry()), MAX_DOWNLOADS_PER_REGISTRY);
        let of_namespace = self.share(namespace.to_owned(), MAX_DOWNLOADS_PER_NAMESPACE);
        let _slots = (of_registry.acquire().await, of_namespace.acquire().await, self.downloads.acquire().await);
        let storage = |error: std::io::Error| {
            Failure::new("Storage", format!("the controller cannot make a temporary file: {error}"))
        };
        let (folder, started) = (tempfile::tempdir().map_err(storage)?, Instant::now());
        let file = folder.path().join("layer");
        registry.download(&artifact.pinned, artifact.digest, artifact.size, &file).await?;
        self.durations.observe(started.elapsed().as_secs_f64());
        info!(image = %artifact.pinned, bytes = artifact.size, "downloaded a bitstream");

        let described = tokio::task::spawn_blocking(move || Description::read(&file)).await;
        let file = match described.map_err(|error| Failure::new("Invalid", error))?.map_err(registry::Error::from) {
            Ok(file) => file,
            Err(error @ registry::Error::Invalid(_)) => return Ok(Err(error.into())),
            Err(error) => return Err(error.into()),
        };
        Ok(Ok(Version {
            digest: file.digest,
            resolved_image: artifact.pinned.to_string(),
            format: file.format.to_string(),
            interface_id: file.interface,
            afu_id: file.afu,
            size: file.size,
            access: None,
        }))
    }

    fn share(&self, owner: String, size: usize) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        shares.retain(|_, slots| slots.strong_count() > 0);
        let slots = shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(size)));
        shares.insert(owner, Arc::downgrade(&slots));
        slots
    }
}

fn export(metrics: &Metrics, state: Arc<State>) {
    metrics.observe(
        "controller_bitstreams",
        "Bitstreams, by the reason of their Fetched condition and by suspension",
        move || {
            let mut counts = BTreeMap::<_, f64>::new();
            for bitstream in state.mappings.read().bitstreams.values() {
                let mut conditions = bitstream.status.iter().flat_map(|status| &status.mapping.conditions);
                let reason = conditions
                    .find(|condition| condition.type_ == FETCHED)
                    .map_or("Fetching", |condition| &condition.reason);
                *counts
                    .entry(vec![("reason", reason.to_owned()), ("suspended", bitstream.spec.suspend.to_string())])
                    .or_default() += 1.0;
            }
            counts.into_iter().collect()
        },
    );
}
