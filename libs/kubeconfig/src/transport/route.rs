//! The way to one API server.

use std::{io, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use gatefold_net::{proxy::Proxies, tls};
use http::{HeaderMap, Uri, header};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::{
    CertificateError, ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::{address::Address, socks, stream::Stream, tunnel};
use crate::{
    config::file::{self, Cluster},
    credential::basic,
};

pub struct Route {
    server: Address,
    proxy: Option<Address>,
    /// `None` if neither the server nor the proxy has TLS. As in Go, this and the name serve for both.
    tls: Option<ClientConfig>,
    tls_server_name: String,
}

impl Route {
    pub fn new(cluster: &Cluster, proxies: &Proxies) -> Result<Self> {
        let server = Address::parse("the server", &cluster.server, &["https", "http"])?;
        let variable = format!("{}_PROXY", server.scheme.to_uppercase());
        let proxy = match cluster.proxy_url.as_str() {
            "" => proxies.for_url(&server.scheme, &server.host, server.port).map(|url| (variable.as_str(), url)),
            url => Some(("proxy-url", url)),
        };
        let proxy = proxy.map(|(what, url)| Address::parse(what, url, &["http", "https", "socks5", "socks5h"]));
        let proxy = proxy.transpose()?;
        let needs_tls = server.has_tls() || proxy.as_ref().is_some_and(Address::has_tls);
        let tls = needs_tls.then(|| trust(cluster)).transpose()?;
        Ok(Self { server, proxy, tls, tls_server_name: cluster.tls_server_name.clone() })
    }

    pub fn is_encrypted(&self) -> bool {
        self.server.has_tls()
    }

    /// For messages.
    pub fn describe(&self) -> String {
        let proxy = self.proxy.as_ref().map(|proxy| format!(" through the proxy {proxy}"));
        format!("{}{}", self.server, proxy.unwrap_or_default())
    }

    /// The server's URL may have a path, as Rancher's do.
    pub fn url_of(&self, path_and_query: &str) -> Result<Uri> {
        Ok(format!("{}{}{path_and_query}", self.server, self.server.path).parse()?)
    }

    /// The logins in the URLs that go with each request.
    pub fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        let forwarder = self.proxy.as_ref().filter(|proxy| self.is_forwarded_by(proxy));
        for (name, address) in [(header::AUTHORIZATION, Some(&self.server)), (header::PROXY_AUTHORIZATION, forwarder)] {
            if let Some([username, password]) = address.and_then(|address| address.login.as_ref()) {
                headers.insert(name, basic(username, password)?);
            }
        }
        Ok(headers)
    }

    /// An HTTP proxy gets plain requests as they are, and tunnels only TLS.
    fn is_forwarded_by(&self, proxy: &Address) -> bool {
        !proxy.is_socks() && !self.server.has_tls()
    }

    pub async fn connect(&self, certificate: Option<Arc<CertifiedKey>>) -> Result<Stream> {
        let stream = match &self.proxy {
            None => dial(&self.server).await?,
            Some(proxy) => self.pass(proxy, certificate.clone()).await.context("the proxy")?,
        };
        self.encrypt(stream, &self.server, certificate).await
    }

    async fn pass(&self, proxy: &Address, certificate: Option<Arc<CertifiedKey>>) -> Result<Stream> {
        let mut stream = self.encrypt(dial(proxy).await?, proxy, certificate).await?;
        if proxy.is_socks() {
            socks::connect(&mut stream, proxy, &self.server).await?;
        } else if self.is_forwarded_by(proxy) {
            stream.is_forwarded = true;
        } else {
            stream = tunnel::connect(stream, proxy, &self.server).await?;
        }
        Ok(stream)
    }

    async fn encrypt(&self, stream: Stream, peer: &Address, certificate: Option<Arc<CertifiedKey>>) -> Result<Stream> {
        let (true, Some(mut config)) = (peer.has_tls(), self.tls.clone()) else { return Ok(stream) };
        if let Some(certificate) = certificate {
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
            // A resumed session would keep the identity of an earlier certificate.
            config.resumption = rustls::client::Resumption::disabled();
        }
        let name = if self.tls_server_name.is_empty() { &peer.host } else { &self.tls_server_name };
        let name = ServerName::try_from(name.clone()).map_err(|_| anyhow!("{name:?} is no name for a certificate"))?;
        Ok(Stream::new(TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(explain)?))
    }
}

/// Tries a host's IPv6 and IPv4 addresses side by side.
async fn dial(address: &Address) -> Result<Stream> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let stream = connector.oneshot(format!("http://{}", address.host_and_port()).parse()?).await;
    Ok(Stream::new(stream.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))?.into_inner()))
}

/// A cluster's own CA replaces the system's, which `SSL_CERT_FILE` and `SSL_CERT_DIR` can name.
fn trust(cluster: &Cluster) -> Result<ClientConfig> {
    if cluster.insecure_skip_tls_verify {
        return Ok(tls::unverified_client_config()?);
    }
    let own =
        file::contents("certificate-authority", &cluster.certificate_authority_data, &cluster.certificate_authority)?;
    let (certificates, lack) = match own.filter(|pem| !pem.is_empty()) {
        Some(pem) => (
            CertificateDer::pem_slice_iter(&pem).flatten().collect(),
            "the certificate-authority is not a certificate in PEM form",
        ),
        None => (
            rustls_native_certs::load_native_certs().certs,
            "the cluster has no certificate-authority, and this system has no CA certificates",
        ),
    };
    let mut roots = RootCertStore::empty();
    ensure!(roots.add_parsable_certificates(certificates.clone()).0 > 0, lack);
    Ok(tls::client_config(roots, certificates)?)
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            anyhow!("its certificate is signed by an unknown authority; check the cluster's certificate-authority")
        }
        Some(rustls::Error::InvalidMessage(_)) => anyhow!("it does not speak TLS"),
        Some(rustls::Error::InvalidCertificate(fault)) => anyhow!(tls::explain(fault)),
        _ => error.into(),
    }
}
