//! One task for each `Bitstream`, which follows its tag and reads the file that it names.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use gatefold_bitstream::{
    Description, Xclbin,
    registry::{self, Artifact, Reference, at_first},
};
use gatefold_crds::{Bitstream, Superseded, Version};
use gatefold_model::{declaration::Kind, id::Digest};
use gatefold_service::{backoff::Backoff, metrics::Metrics};
use kube::ResourceExt;
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{
    downloads::{Activity, Downloads},
    history,
    signatures::{Checks, Outcome, Requirements},
    verifier::Verifier,
};
use crate::{
    access::sources,
    api::{
        pull_secrets::{self, Failure},
        registries::{Place, Registries},
        server::ApiServer,
    },
    cache::{Cache, objects::Key},
    fair::Slots,
    reconcile::{job::Job, queue::Queue},
};

/// Whether the last attempt to follow `spec.image` succeeded. `Ready` can be true without it.
pub const FETCHED: &str = "Fetched";
/// Each check lists the pods of the namespaces that may use a `Bitstream`.
const MAX_HISTORY_CHECKS: usize = 4;
const HISTORY_INTERVAL: Duration = Duration::from_secs(30);

/// What came of reading files, so that neither a good nor a bad one is downloaded twice.
type Verdicts = HashMap<Digest, Result<Version, Failure>>;

/// What a task keeps from one attempt to the next.
struct Memory {
    verdicts: Verdicts,
    /// What `spec.image` named last.
    artifact: Option<Artifact>,
    checks: Checks,
}

#[derive(Clone, Default)]
pub struct Findings {
    /// `None` until the first attempt has ended.
    pub latest: Option<Result<Version, Failure>>,
    /// `None` unless the attempt that is under way has had to wait.
    pub activity: Option<Activity>,
    pub unused: Vec<Superseded>,
    /// The artifact of the file that was current, and what its signatures came to.
    pub checked: Option<(String, Outcome)>,
    /// The signers of earlier files, by artifact.
    pub earlier_signers: HashMap<String, Vec<String>>,
}

struct Pull {
    /// The UID, the generation, the request for a refresh and the policies that the task is for.
    subject: (Option<String>, Option<i64>, Option<String>, Requirements),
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
    pub fn new(
        server: &ApiServer,
        cache: &Arc<Cache>,
        queue: &Arc<Queue<Job>>,
        registries: Registries,
        metrics: &Metrics,
    ) -> Self {
        export(metrics, cache.clone());
        let buckets = exponential_buckets(0.125, 2.0, 12);
        let puller = Puller {
            server: server.clone(),
            cache: cache.clone(),
            queue: queue.clone(),
            verifier: Verifier::new(registries.clone()),
            registries,
            downloads: Downloads::default(),
            history_checks: Slots::new(MAX_HISTORY_CHECKS),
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
    pub fn findings(&self, key: &Key, bitstream: &Arc<Bitstream>, required: &Requirements) -> Findings {
        let subject =
            (bitstream.uid(), bitstream.metadata.generation, bitstream.requested_refresh().cloned(), required.clone());
        let mut running = self.running.lock();
        if let Some(pull) = running.get(key).filter(|pull| pull.subject == subject) {
            return pull.findings.lock().clone();
        }
        let findings = Arc::<Mutex<Findings>>::default();
        let task =
            tokio::spawn(self.puller.clone().run(key.clone(), bitstream.clone(), required.clone(), findings.clone()));
        running.insert(key.clone(), Pull { subject, findings, _task: AbortOnDropHandle::new(task) });
        Findings::default()
    }
}

struct Puller {
    server: ApiServer,
    cache: Arc<Cache>,
    queue: Arc<Queue<Job>>,
    registries: Registries,
    verifier: Verifier,
    downloads: Downloads,
    history_checks: Slots,
    durations: Histogram,
}

impl Puller {
    async fn run(
        self: Arc<Self>,
        key: Key,
        bitstream: Arc<Bitstream>,
        required: Requirements,
        findings: Arc<Mutex<Findings>>,
    ) {
        let wake = || self.queue.extend([Job::Mapping(Kind::Bitstream, key.clone())]);
        let report = |activity| {
            findings.lock().activity = Some(activity);
            wake();
        };
        let follow = async {
            if bitstream.spec.suspend {
                return;
            }
            let interval = humantime::parse_duration(&bitstream.spec.interval)
                .unwrap_or(Duration::from_secs(600))
                .max(Duration::from_secs(1));
            let mut backoff =
                Backoff::new(Duration::from_secs(2).min(interval), Duration::from_secs(300).min(interval));
            // An earlier release did not note an xclbin's interfaces, so such a file is read once more.
            let complete = bitstream.versions().filter(|it| it.interface_id.is_some() || it.interface_uuids.is_some());
            let mut memory = Memory {
                verdicts: complete.map(|version| (version.digest, Ok(version.clone()))).collect(),
                artifact: bitstream.current().and_then(artifact_of),
                checks: Checks::new(&bitstream, required.all.clone()),
            };
            let mut unchecked_history =
                Vec::from_iter(bitstream.versions().skip(1).filter(|_| !required.all.is_empty()));
            loop {
                memory.checks.begin_round();
                if !required.all.is_empty() {
                    let checked = self.check_current(&key, &bitstream, &mut memory.checks).await;
                    findings.lock().checked = checked;
                    wake();
                }
                let latest = self.fetch(&bitstream, &required, &mut memory, &report).await;
                let is_settled = latest.as_ref().is_ok_and(|it| required.all.unmet_by(&it.signed_by).is_none());
                let is_final = is_settled && bitstream.spec.image.contains('@');
                let pause = match &latest {
                    // A signature often comes a moment after its file.
                    Ok(_) if !is_settled => backoff.delay(),
                    Ok(_) => {
                        backoff.reset();
                        interval.mul_f64(0.9 + fastrand::f64() / 10.0)
                    }
                    Err(Failure { reason, message }) => {
                        warn!(key.namespace, key.name, reason, "cannot fetch a Bitstream: {message}");
                        backoff.delay()
                    }
                };
                if let Ok(Version { resolved_image: image, .. }) = &latest
                    && let Some(outcome) = memory.checks.known(image)
                {
                    findings.lock().checked = Some((image.clone(), outcome));
                }
                findings.lock().latest = Some(latest);
                findings.lock().activity = None;
                wake();
                // Pods may still have, or wait for, files from before the policies. These are looked at once.
                for earlier in unchecked_history.drain(..) {
                    if let Ok(verification) = self.check(&key, &bitstream, earlier, &mut memory.checks).await {
                        findings.lock().earlier_signers.insert(earlier.resolved_image.clone(), verification.signed_by);
                        wake();
                    }
                }
                if is_final {
                    break;
                }
                sleep(pause).await;
            }
        };
        let prune = async {
            let mut backoff = Backoff::new(HISTORY_INTERVAL, Duration::from_secs(600));
            loop {
                let stored = self.cache.mappings.read().bitstreams.get(&key).cloned();
                let Some(stored) = stored.filter(|stored| stored.versions().nth(1).is_some()) else {
                    backoff.reset();
                    sleep(HISTORY_INTERVAL).await;
                    continue;
                };
                let slot = self.history_checks.acquire(&key.namespace).await;
                match history::unused(&self.server, &self.cache, &key, &stored).await {
                    Ok(unused) => findings.lock().unused = unused,
                    Err(error) => warn!(key.namespace, key.name, %error, "cannot tell which earlier files are in use"),
                }
                drop(slot);
                wake();
                backoff.wait().await;
            }
        };
        tokio::join!(follow, prune);
    }

    /// The file in use may be older than the policies, and `spec.image` may no longer lead to it.
    async fn check_current(&self, key: &Key, bitstream: &Bitstream, checks: &mut Checks) -> Option<(String, Outcome)> {
        let current = self.cache.mappings.read().bitstreams.get(key)?.current()?.clone();
        Some((current.resolved_image.clone(), self.check(key, bitstream, &current, checks).await))
    }

    async fn check(&self, key: &Key, bitstream: &Bitstream, version: &Version, checks: &mut Checks) -> Outcome {
        let verify = |signers| async move {
            let image = pull_secrets::reference(&version.resolved_image)?;
            let settings = sources::settings(bitstream, version);
            let places = self.registries.places(&self.server, bitstream, &settings, &image).await?;
            self.verifier.verify(&key.namespace, &image, &places, signers).await
        };
        checks.of(&version.resolved_image, verify).await
    }

    /// A file is read for each object that names it. Knowing another tenant's digest must not be enough to use it.
    async fn fetch(
        &self,
        bitstream: &Bitstream,
        required: &Requirements,
        memory: &mut Memory,
        report: impl Fn(Activity),
    ) -> Result<Version, Failure> {
        let reference = pull_secrets::reference(&bitstream.spec.image)?;
        let (namespace, settings) = (bitstream.namespace().unwrap_or_default(), bitstream.spec.access());
        let places = self.registries.places(&self.server, bitstream, &settings, &reference).await?;
        let artifact = self.resolve(&reference, &places, memory.artifact.as_ref()).await?;
        memory.artifact = Some(artifact.clone());
        let image = artifact.pinned.to_string();
        // Before the download, so that nothing of an unsigned file is read.
        let verify = |signers| self.verifier.verify(&namespace, &artifact.pinned, &places, signers);
        let signed_by = required.admit(&image, memory.checks.of(&image, verify).await)?;
        let verdict = match memory.verdicts.get(&artifact.digest) {
            Some(verdict) => verdict.clone(),
            None => self.read(&places, &artifact, &namespace, report).await?,
        };
        memory.verdicts = [(artifact.digest, verdict.clone())].into();
        let version = Version { resolved_image: image, access: Some(settings), signed_by, ..verdict? };
        // An alias may come or change at any time, so what is wrong with it is no fault of the file.
        if version.aliased_xclbin(&bitstream.spec).is_none() {
            version.target(&bitstream.spec).map_err(|problem| Failure::new("Invalid", problem))?;
        }
        Ok(version)
    }

    /// The artifact keeps the name of its own registry, whichever place answers.
    async fn resolve(
        &self,
        reference: &Reference,
        places: &[Place],
        known: Option<&Artifact>,
    ) -> Result<Artifact, Failure> {
        let resolve = at_first(places, |place| async move {
            let registry = self.registries.connect(place)?;
            match known {
                Some(known) => registry.resolve_again(&place.reference, known).await,
                None => registry.resolve(&place.reference).await,
            }
        });
        let found = resolve.await?;
        Ok(Artifact { pinned: found.pinned.digest().map_or(found.pinned, |manifest| reference.pin(manifest)), ..found })
    }

    /// The outer error is the download's, and worth another try. The inner one is the file's own.
    async fn read(
        &self,
        places: &[Place],
        artifact: &Artifact,
        namespace: &str,
        report: impl Fn(Activity),
    ) -> Result<Result<Version, Failure>, Failure> {
        let download = |file: PathBuf| async move {
            let started = Instant::now();
            let file = &file;
            let download = at_first(places, |place| async move {
                self.registries.connect(place)?.download(&place.reference, artifact.digest, artifact.size, file).await
            });
            download.await?;
            self.durations.observe(started.elapsed().as_secs_f64());
            Ok::<_, Failure>(())
        };
        let downloaded = self.downloads.run(namespace, artifact.pinned.registry(), report, download).await?;
        info!(image = %artifact.pinned, bytes = artifact.size, "downloaded a bitstream");

        let describe = move || {
            let file = Description::read(downloaded.file())?;
            let interfaces =
                file.xclbin.as_ref().map(|_| Xclbin::required_interfaces(downloaded.file())).transpose()?;
            Ok::<_, gatefold_bitstream::Error>((file, interfaces))
        };
        let described = tokio::task::spawn_blocking(describe).await;
        let (file, interface_uuids) =
            match described.map_err(|error| Failure::new("Invalid", error))?.map_err(registry::Error::from) {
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
            interface_uuids,
            size: file.size,
            access: None,
            signed_by: Vec::new(),
        }))
    }
}

fn artifact_of(version: &Version) -> Option<Artifact> {
    Some(Artifact { pinned: version.resolved_image.parse().ok()?, digest: version.digest, size: version.size })
}

fn export(metrics: &Metrics, cache: Arc<Cache>) {
    metrics.observe(
        "controller_bitstreams",
        "Bitstreams, by the reason of their Fetched condition and by suspension",
        move || {
            let mut counts = BTreeMap::<_, f64>::new();
            for bitstream in cache.mappings.read().bitstreams.values() {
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
