//! The gRPC services.

mod auth;
mod grants;
mod mappings;
mod nodes;
mod sources;
mod stream;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream::BoxStream};
use gatefold_proto::v1::{self, mappings_server::MappingsServer, nodes_server::NodesServer};
use gatefold_service::daemon::Daemon;
use kube::Client;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, service::Routes};
use tonic_health::ServingStatus;

use self::auth::{Authoriser, Caller};
use crate::{inventory::Writer, state::State};

const MAX_REQUEST_BYTES: usize = 256 << 10;
/// Calls that read from the API server on a client's behalf.
const MAX_CONCURRENT_READS: usize = 64;

/// What the services share.
struct Backend {
    client: Client,
    state: Arc<State>,
    auth: Authoriser,
    inventory: Writer,
    reads: Semaphore,
    streams: Family<[(&'static str, &'static str); 1], Gauge>,
}

#[derive(Clone)]
struct Services(Arc<Backend>);

/// Messages are boxed, since a channel of any size sets aside room for 64.
type Outbox<T> = mpsc::Sender<Box<Result<T, Status>>>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// The future keeps the gRPC health service in step with `/readyz`.
pub fn routes(
    client: &Client,
    state: &Arc<State>,
    daemon: &Daemon,
) -> Result<(Routes, impl Future<Output = ()> + use<>)> {
    let services = Services(Arc::new(Backend {
        client: client.clone(),
        state: state.clone(),
        auth: Authoriser::new(client.clone(), &daemon.metrics),
        inventory: Writer::new(client),
        reads: Semaphore::new(MAX_CONCURRENT_READS),
        streams: daemon.metrics.add("controller_streams", "Open streams, by the kind of client"),
    }));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    let routes = Routes::new(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(MappingsServer::new(services.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(NodesServer::new(services).max_decoding_message_size(MAX_REQUEST_BYTES));

    let probes = daemon.probes.clone();
    let report = async move {
        let mut reported = None;
        loop {
            let status = if probes.is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
            if reported.replace(status) != Some(status) {
                for service in ["", v1::mappings_server::SERVICE_NAME, v1::nodes_server::SERVICE_NAME] {
                    reporter.set_service_status(service, status).await;
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    Ok((routes.prepare(), report))
}

impl Backend {
    /// Fails while this replica's picture of the cluster is missing or stale.
    fn fit(&self) -> Result<&State, Status> {
        self.state.obstacle().map_or(Ok(&self.state), |obstacle| Err(Status::unavailable(obstacle)))
    }

    async fn read_slot(&self) -> Result<SemaphorePermit<'_>, Status> {
        let slot = tokio::time::timeout(Duration::from_secs(10), self.reads.acquire()).await.ok().and_then(Result::ok);
        slot.ok_or_else(|| Status::resource_exhausted("too many calls are waiting for the API server"))
    }
}

impl Services {
    /// Runs `produce` until the client leaves, its access ends, or this replica should no longer be relied on.
    fn stream<T: Send + 'static, F: Future<Output = Result<(), Status>> + Send + 'static>(
        &self,
        client_kind: &'static str,
        caller: Caller,
        produce: impl FnOnce(Outbox<T>) -> F,
    ) -> Stream<T> {
        // Room for one message, so a client that stops reading costs little.
        let (outbox, stream) = mpsc::channel(1);
        // Boxed, or the task would have room for it twice: as it was captured, and as it is awaited.
        let (backend, production) = (self.0.clone(), Box::pin(produce(outbox.clone())));
        tokio::spawn(async move {
            let open = backend.streams.get_or_create_owned(&[("client", client_kind)]);
            open.inc();
            let ending = tokio::select! {
                ending = production => ending,
                () = outbox.closed() => Ok(()),
                status = backend.auth.lapse(&caller) => Err(status),
                () = backend.state.unfit() => {
                    Err(Status::unavailable(backend.state.obstacle().unwrap_or_else(|| "shutting down".to_owned())))
                }
            };
            open.dec();
            if let Err(status) = ending {
                let _ = outbox.send_timeout(Box::new(Err(status)), Duration::from_secs(1)).await;
            }
        });
        ReceiverStream::new(stream).map(|message| *message).boxed()
    }
}

fn api_failure(error: kube::Error) -> Status {
    Status::unavailable(format!("the controller cannot read from the API server: {error}"))
}

/// Names go into the paths of API requests, so nothing but a name may pass.
fn object_name<'a>(field: &str, name: &'a str) -> Result<&'a str, Status> {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let is_name = name.len() <= 253
        && name.bytes().next().is_some_and(is_plain)
        && name.bytes().all(|byte| is_plain(byte) || b"-.".contains(&byte));
    let excerpt = gatefold_model::excerpt(name);
    is_name
        .then_some(name)
        .ok_or_else(|| Status::invalid_argument(format!("{field} {excerpt:?} is not a Kubernetes name")))
}
