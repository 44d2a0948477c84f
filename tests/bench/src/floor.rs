//! The least that a webhook could cost: Gatefold's runtime, TLS and HTTP server, with one answer to every request.

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::Result;
use gatefold_service::{
    daemon::{self, CommonFlags, Daemon},
    probes::response,
    server::Server,
    tls::{CertDir, Identity, MinVersion},
};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;

const ANSWER: &str = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"allowed":true}}"#;

#[derive(Debug, clap::Parser)]
struct Settings {
    #[arg(long)]
    listen: SocketAddr,
    #[arg(long)]
    cert_dir: PathBuf,
    #[command(flatten)]
    common: CommonFlags,
}

impl daemon::Settings for Settings {
    fn common(&self) -> &CommonFlags {
        &self.common
    }
}

/// The webhook's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    daemon::main(run)
}

async fn run(settings: Settings, daemon: Daemon) -> Result<()> {
    let identity = Arc::new(Identity::default());
    CertDir::open(&settings.cert_dir, identity.clone())?;
    let server = Server::bind(settings.listen, Some(identity.acceptor(MinVersion::Tls13)?), 2048).await?;
    let answer = |mut request: Request<Incoming>| async move {
        while let Some(Ok(_)) = request.frame().await {}
        Ok::<_, Infallible>(response(StatusCode::OK, "application/json", ANSWER))
    };
    server.serve(tower::service_fn(answer), daemon.shutdown).await;
    Ok(())
}
