//! A real webhook, fed over TLS by a stand-in for the controller. An API server that took 1,000 changes a second
//! would leave a small machine no time for reviews.

use std::{
    net::SocketAddr,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::stream::{BoxStream, StreamExt};
use gatefold_model::{
    mapping::{Grant, Target},
    table::Change,
};
use gatefold_proto::v1::{
    ConfirmRequest, ConfirmResponse, ListMappingsRequest, ListMappingsResponse, MappingUpdate, WatchMappingsRequest,
    mapping_update::Kind,
    mappings_server::{Mappings, MappingsServer},
};
use gatefold_service::{
    server::Server,
    tls::{CertDir, Identity, MinVersion},
};
use gatefold_testbed::{
    cluster::Pki,
    ids::{ARRIA10, NLB3},
    net::{self, free_address},
    process::Process,
    sandbox::Sandbox,
    wait::eventually_eq,
};
use parking_lot::Mutex;
use tokio::{
    runtime::{self, Handle},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status};

use crate::{
    https::Endpoint,
    load::Load,
    review::{FUNCTION, review},
};

const PER_NAMESPACE: usize = 100;
const PER_MESSAGE: usize = 500;
const REVIEWS: usize = 1000;
const MAX_LAG: Duration = Duration::from_millis(200);
const SIZE_METRIC: &str = "gatefold_webhook_mappings";

pub struct FedWebhook {
    pub process: Process,
    pub endpoint: Endpoint,
    health: SocketAddr,
    apart: Apart,
    updates: mpsc::Sender<MappingUpdate>,
    mappings: usize,
    snapshots: Mutex<usize>,
}

/// A thread for the stand-in, so that its work is not added to the times that the client takes.
struct Apart {
    handle: Handle,
    _stop: DropGuard,
}

impl Apart {
    fn new() -> Result<Self> {
        let (runtime, stop) = (runtime::Builder::new_current_thread().enable_all().build()?, CancellationToken::new());
        let this = Self { handle: runtime.handle().clone(), _stop: stop.clone().drop_guard() };
        thread::spawn(move || runtime.block_on(stop.cancelled()));
        Ok(this)
    }
}

impl FedWebhook {
    pub async fn start(sandbox: &Sandbox, pki: &Pki, mappings: usize) -> Result<Self> {
        let identity = Arc::new(Identity::default());
        CertDir::open(Path::new(&pki.folder), identity.clone())?;
        let bound = Server::bind(free_address()?, Some(identity.acceptor(MinVersion::Tls13)?), 16);
        let apart = Apart::new()?;
        let server = apart.handle.spawn(bound).await??;
        let (address, health) = (free_address()?, free_address()?);
        let flags = [
            format!("--controller=https://{}", server.address()?),
            format!("--controller-ca={}", pki.ca),
            format!("--token-file={}", sandbox.write("token", "unchecked")?),
            format!("--cert-dir={}", pki.folder),
            format!("--bind-address={}", address.ip()),
            format!("--port={}", address.port()),
            format!("--health-listen={health}"),
        ];
        let (updates, stream) = mpsc::channel(1);
        apart.handle.spawn(server.serve(MappingsServer::new(Feeder(Some(stream).into())), CancellationToken::new()));

        let process = sandbox.spawn(&format!("gatefold-webhook-{mappings}"), "gatefold-webhook", &flags)?;
        let endpoint = Endpoint::new(address, &pki.ca)?;
        let this = Self { process, endpoint, health, apart, updates, mappings, snapshots: 0.into() };
        this.send_snapshot().await?;
        eventually_eq("the table", mappings as f64, || net::metric(health, SIZE_METRIC, &[]))?;
        Ok(this)
    }

    /// Returns once the webhook has taken it.
    pub async fn send_snapshot(&self) -> Result<()> {
        for first in (0..self.mappings).step_by(PER_MESSAGE) {
            let part = (first..self.mappings.min(first + PER_MESSAGE)).map(|index| mapping(index, 0));
            let part = MappingUpdate::new(Kind::SnapshotPart, part.collect::<Result<Vec<_>>>()?);
            self.updates.send(MappingUpdate { begins_snapshot: first == 0, ..part }).await?;
        }
        self.updates.send(MappingUpdate::new(Kind::SnapshotEnd, [])).await?;
        *self.snapshots.lock() += 1;
        let taken = || Ok(self.process.log()?.matches("received the mapping table").count());
        eventually_eq("the webhook to take a snapshot", *self.snapshots.lock(), taken)
    }

    /// Changes one mapping a millisecond, each in a message of its own.
    pub async fn churn(&self, period: Duration) -> Result<()> {
        let (updates, mappings) = (self.updates.clone(), self.mappings);
        let churn = async move {
            let (start, mut ticks) = (Instant::now(), tokio::time::interval(Duration::from_millis(1)));
            while ticks.tick().await.into_std() < start + period {
                let change = mapping(fastrand::usize(..mappings), fastrand::u32(1..))?;
                updates.send(MappingUpdate::new(Kind::Changes, [change])).await?;
            }
            anyhow::Ok(())
        };
        self.apart.handle.spawn(churn).await??;
        self.check_in_step().await
    }

    /// Buffers could hide that the webhook has fallen behind. A last change shows whether it has.
    async fn check_in_step(&self) -> Result<()> {
        let change = |target| Change::Mapping { namespace: namespace(0), name: "last".to_owned(), target };
        let added = change(Some(Target::Region(ARRIA10.parse()?).into()));
        self.updates.send(MappingUpdate::new(Kind::Changes, [added])).await?;
        tokio::time::sleep(MAX_LAG).await;
        let size = net::metric(self.health, SIZE_METRIC, &[])?;
        ensure!(size > self.mappings as f64, "the webhook is over {MAX_LAG:?} behind the changes");
        Ok(self.updates.send(MappingUpdate::new(Kind::Changes, [change(None)])).await?)
    }

    /// Reviews from all the table's namespaces. There are as many for any table, so that the client's work is the same.
    pub fn load(&self, workers: usize) -> Load {
        let namespaces = (0..self.mappings).step_by(PER_NAMESPACE).map(namespace).cycle().take(REVIEWS);
        let reviews = namespaces.map(|namespace| review(&namespace, FUNCTION, workers));
        Load { endpoint: self.endpoint.clone(), reviews: reviews.collect(), allowed: true }
    }
}

fn namespace(index: usize) -> String {
    match index / PER_NAMESPACE {
        0 => "default".to_owned(),
        number => format!("team-{number}"),
    }
}

/// Each namespace has [`FUNCTION`]. No two other mappings are for the same function, so the table can share nothing.
fn mapping(index: usize, revision: u32) -> Result<Change> {
    let (name, afu) = match index % PER_NAMESPACE {
        0 => (FUNCTION.to_owned(), NLB3.to_owned()),
        number => (format!("arria10.dcp1.2-function-{number}"), format!("{index:024x}{revision:08x}")),
    };
    let (interface, afu) = (ARRIA10.parse()?, afu.parse()?);
    let target = match index % 2 {
        0 => Target::Orchestrated(Grant { interface, afu, digest: None }),
        _ => Target::preprogrammed(interface, afu).context("the function has no resource name")?,
    };
    Ok(Change::Mapping { namespace: namespace(index), name, target: Some(target.into()) })
}

struct Feeder(Mutex<Option<mpsc::Receiver<MappingUpdate>>>);

#[tonic::async_trait]
impl Mappings for Feeder {
    type WatchStream = BoxStream<'static, Result<MappingUpdate, Status>>;

    async fn watch(&self, _: Request<WatchMappingsRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let updates = self.0.lock().take().ok_or_else(|| Status::aborted("the one stream was lost"))?;
        Ok(Response::new(ReceiverStream::new(updates).map(Ok).boxed()))
    }

    async fn list(&self, _: Request<ListMappingsRequest>) -> Result<Response<ListMappingsResponse>, Status> {
        Err(Status::unimplemented("the feeder only streams"))
    }

    async fn confirm(&self, _: Request<ConfirmRequest>) -> Result<Response<ConfirmResponse>, Status> {
        Err(Status::unimplemented("the feeder only streams"))
    }
}
