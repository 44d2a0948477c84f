//! HTTP/1.1 over TLS on kept-alive connections, as the API server calls a webhook.

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use gatefold_service::tls;
use http::{Request, Uri, header::HOST, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

#[derive(Clone)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Where reviews are posted.
    path: String,
    tls: Arc<ClientConfig>,
}

impl Endpoint {
    pub fn new(address: SocketAddr, ca_file: &str) -> Result<Self> {
        let mut tls = ClientConfig::clone(tls::connector(Path::new(ca_file))?.config());
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { address, path: "/pods".to_owned(), tls: tls.into() })
    }

    /// Someone else's webhook, called in the same way. It is sent no secret, so any certificate will do.
    pub fn to_peer(&self, url: &Uri) -> Result<Self> {
        let address = url.authority().and_then(|authority| authority.as_str().parse::<SocketAddr>().ok());
        let address = address.filter(|address| address.ip().is_loopback() && url.scheme_str() == Some("https"));
        let address = address.context("the peer must be on loopback, as https://127.0.0.1:PORT/PATH")?;
        let mut tls = gatefold_net::tls::unverified_client_config()?;
        tls.alpn_protocols = self.tls.alpn_protocols.clone();
        Ok(Self { address, path: url.path().to_owned(), tls: tls.into() })
    }

    pub async fn handshake(&self) -> Result<TlsStream<TcpStream>> {
        let socket =
            TcpStream::connect(self.address).await.with_context(|| format!("no server at {}", self.address))?;
        socket.set_nodelay(true)?;
        Ok(TlsConnector::from(self.tls.clone()).connect(self.address.ip().into(), socket).await?)
    }

    pub async fn connect(&self) -> Result<Connection> {
        Connection::over(self.handshake().await?, &self.path).await
    }
}

pub struct Connection {
    sender: SendRequest<Full<Bytes>>,
    path: Uri,
}

impl Connection {
    pub async fn over(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, path: &str) -> Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(io)).await?;
        tokio::spawn(connection);
        Ok(Self { sender, path: path.parse()? })
    }

    /// Posts JSON to the connection's own path.
    pub async fn post(&mut self, body: Bytes) -> Result<Bytes> {
        self.send(Request::post(self.path.clone()).header("content-type", "application/json"), body).await
    }

    /// Any status but a success is an error.
    pub async fn send(&mut self, request: Builder, body: Bytes) -> Result<Bytes> {
        self.sender.ready().await?;
        let response = self.sender.send_request(request.header(HOST, "localhost").body(Full::new(body))?).await?;
        let (status, body) = (response.status(), response.collect().await?.to_bytes());
        ensure!(status.is_success(), "{status}: {:.500}", String::from_utf8_lossy(&body));
        Ok(body)
    }
}
