//! HTTP for registries: trust, proxies, redirects, and limits on time and size.

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures::TryStreamExt;
use gatefold_net::proxy::Proxies;
use reqwest::{
    Body, Client, Method, Proxy, Response, StatusCode, Url,
    header::{self, HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::AsyncReadExt,
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::io::ReaderStream;

use super::Error;

/// For DNS, TCP and TLS together.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a registry may take to begin its reply, and then to send each [`STALL_BYTES`] of it.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
pub const STALL_BYTES: usize = 64 << 10;
/// How long an upload may make no progress. It is longer because the registry stores the file before it answers.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 10;

/// The host's roots. A container image without any gets Mozilla's.
static ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    roots
});

#[derive(Clone)]
pub(super) struct Transport {
    client: Client,
    pub plain_http: bool,
    pub stall_timeout: Duration,
}

/// A request that can be sent more than once.
pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub payload: Payload,
}

pub(super) enum Payload {
    None,
    Bytes(Bytes),
    Form(Vec<(&'static str, String)>),
    File { path: PathBuf, size: u64, progress: Arc<dyn Fn(u64) + Send + Sync> },
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: HeaderMap::new(), payload: Payload::None }
    }

    pub fn header(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }

    pub fn payload(self, payload: Payload) -> Self {
        Self { payload, ..self }
    }
}

impl Transport {
    pub fn new(ca_pem: Option<&[u8]>, plain_http: bool) -> Result<Self, Error> {
        let mut roots = ROOTS.clone();
        let given = CertificateDer::pem_slice_iter(ca_pem.unwrap_or_default())
            .collect::<Result<Vec<_>, _>>()
            .unwrap_or_default();
        if roots.add_parsable_certificates(given.clone()).0 == 0 && ca_pem.is_some() {
            return Err(Error::Invalid("the registry's CA is not a certificate in PEM form".into()));
        }
        let unusable = |error: &dyn std::error::Error| Error::Invalid(format!("cannot set up HTTPS: {error}"));
        let proxies = Proxies::from_environment();
        let proxy_of = move |url: &Url| {
            proxies.for_url(url.scheme(), url.host_str()?, url.port_or_known_default()?).map(str::to_owned)
        };
        let client = Client::builder()
            .tls_backend_preconfigured(
                gatefold_net::tls::client_config(roots, given).map_err(|error| unusable(&error))?,
            )
            .proxy(Proxy::custom(proxy_of))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(concat!("gatefold/", env!("CARGO_PKG_VERSION")));
        Ok(Self { client: client.build().map_err(|error| unusable(&error))?, plain_http, stall_timeout: STALL_TIMEOUT })
    }

    /// Follows redirects. Only the origin of the request sees `authorization` or a payload.
    pub async fn send(&self, request: &Request, authorization: Option<&HeaderValue>) -> Result<Reply, Error> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let at_home = |url: &Url| url.origin() == request.url.origin();
            let reply = self.send_once(request, &url, authorization.filter(|_| at_home(&url))).await?;
            let only_reads = matches!(request.method, Method::GET | Method::HEAD);
            match reply.location().filter(|_| reply.status().is_redirection()) {
                Some(next) if only_reads || at_home(&next) => url = next,
                _ => return Ok(reply),
            }
        }
        Err(Error::Unreachable(format!("{} redirects more than {MAX_REDIRECTS} times", host(&request.url))))
    }

    async fn send_once(&self, request: &Request, url: &Url, login: Option<&HeaderValue>) -> Result<Reply, Error> {
        let host = host(url);
        if !(url.scheme() == "https" || url.scheme() == "http" && self.plain_http) {
            return Err(Error::Invalid(format!("the registry points to {host}, which does not use HTTPS")));
        }
        let mut builder = self.client.request(request.method.clone(), url.clone()).headers(request.headers.clone());
        if let Some(login) = login {
            builder = builder.header(header::AUTHORIZATION, login);
        }
        let moved = Arc::new(Notify::new());
        let mut patience = self.stall_timeout;
        builder = match &request.payload {
            Payload::None => builder,
            Payload::Bytes(bytes) => builder.header(header::CONTENT_LENGTH, bytes.len()).body(bytes.clone()),
            Payload::Form(fields) => builder.form(fields),
            Payload::File { path, size, progress } => {
                let file = tokio::fs::File::open(path).await;
                let file = file.map_err(|error| Error::Storage(format!("{}: {error}", path.display())))?;
                let (progress, moved, mut sent) = (progress.clone(), moved.clone(), 0);
                let chunks = ReaderStream::with_capacity(file.take(*size), 256 << 10).inspect_ok(move |chunk| {
                    sent += chunk.len() as u64;
                    progress(sent);
                    moved.notify_one();
                });
                patience = UPLOAD_TIMEOUT;
                builder.header(header::CONTENT_LENGTH, *size).body(Body::wrap_stream(chunks))
            }
        };

        let mut sending = std::pin::pin!(builder.send());
        let response = loop {
            tokio::select! {
                response = &mut sending => break response,
                () = moved.notified() => {}
                () = sleep(patience) => {
                    return Err(Error::Unreachable(format!("{host} gave no answer in {patience:?}")));
                }
            }
        };
        let response =
            response.map_err(|error| Error::Unreachable(format!("cannot reach {host}: {}", cause(error))))?;
        // The query of a storage service's URL is a credential.
        let (path, status) = (url.path(), response.status().as_u16());
        tracing::debug!(method = %request.method, host, path, status, "registry request");
        let stall_timeout = self.stall_timeout;
        Ok(Reply { response, stall_timeout, deadline: Instant::now() + stall_timeout, since_deadline: 0 })
    }
}

pub(super) struct Reply {
    response: Response,
    stall_timeout: Duration,
    deadline: Instant,
    since_deadline: usize,
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn url(&self) -> &Url {
        self.response.url()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub fn location(&self) -> Option<Url> {
        self.url().join(self.headers().get(header::LOCATION)?.to_str().ok()?).ok()
    }

    /// The next part of the body. A trickle counts as a stall, or it could hold a download open for ever.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        if self.since_deadline >= STALL_BYTES {
            (self.deadline, self.since_deadline) = (Instant::now() + self.stall_timeout, 0);
        }
        let failure = match timeout_at(self.deadline, self.response.chunk()).await {
            Ok(Ok(chunk)) => {
                self.since_deadline += chunk.as_ref().map_or(0, Bytes::len);
                return Ok(chunk);
            }
            Ok(Err(error)) => format!("was cut short: {}", cause(error)),
            Err(_) => format!("stalled: under {} KiB came in {:?}", STALL_BYTES >> 10, self.stall_timeout),
        };
        Err(Error::Unreachable(format!("the download from {} {failure}", host(self.url()))))
    }

    /// The whole body, unless it is longer than `limit`.
    pub async fn body(&mut self, limit: usize) -> Result<Option<Vec<u8>>, Error> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if body.len() + chunk.len() > limit {
                return Ok(None);
            }
            body.extend(chunk);
        }
        Ok(Some(body))
    }
}

pub(super) fn host(url: &Url) -> String {
    let name = gatefold_model::excerpt(url.host_str().unwrap_or_default());
    url.port().map_or_else(|| name.clone(), |port| format!("{name}:{port}"))
}

/// The innermost error is the one that says what happened.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let mut cause = chain.last().unwrap_or(&error);
    // An `io::Error` hides what it wraps from that chain.
    while let Some(inner) = cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        cause = inner;
    }
    match cause.downcast_ref() {
        Some(rustls::Error::InvalidMessage(_)) => "it does not speak TLS; is it a plain HTTP registry?".into(),
        Some(rustls::Error::InvalidCertificate(fault)) => gatefold_net::tls::explain(fault),
        _ => cause.to_string(),
    }
}
