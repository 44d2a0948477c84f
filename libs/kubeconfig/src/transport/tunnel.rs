//! HTTP's CONNECT. hyper-util has it too, but drops the status with which a proxy refuses.

use anyhow::{Result, ensure};
use http::{Request, header};
use hyper::{client::conn::http1, upgrade};
use hyper_util::rt::TokioIo;

use super::{address::Address, stream::Stream};
use crate::credential::basic;

/// `stream` is connected to the proxy, and the result to the server.
pub async fn connect(stream: Stream, proxy: &Address, server: &Address) -> Result<Stream> {
    let target = server.host_and_port();
    let mut request = Request::connect(&target).header(header::HOST, &target);
    if let Some([username, password]) = &proxy.login {
        request = request.header(header::PROXY_AUTHORIZATION, basic(username, password)?);
    }
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request.body(String::new())?).await?;
    ensure!(response.status().is_success(), "it answers {}", response.status());
    Ok(Stream::new(TokioIo::new(upgrade::on(response).await?)))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, duplex};

    use super::*;

    /// What the proxy is sent, and what then comes through the tunnel.
    async fn connect_with_answer(answer: &str) -> (String, Result<String>) {
        let (near, far) = duplex(1024);
        let [proxy, server] = ["http://ann:pw@proxy.test", "https://[fd00::1]"]
            .map(|url| Address::parse("it", url, &["http", "https"]).unwrap());
        let serve = async {
            let (mut far, mut head) = (BufReader::new(far), String::new());
            while far.read_line(&mut head).await.unwrap() > "\r\n".len() {}
            far.write_all(answer.as_bytes()).await.unwrap();
            head
        };
        let read = async {
            let mut text = String::new();
            connect(Stream::new(near), &proxy, &server).await?.read_to_string(&mut text).await?;
            Ok(text)
        };
        tokio::join!(serve, read)
    }

    #[tokio::test]
    async fn a_tunnel_loses_no_byte_and_a_refusal_keeps_its_status() {
        let (head, read) = connect_with_answer("HTTP/1.0 200 Connection established\r\n\r\nhello").await;
        let expected =
            "CONNECT [fd00::1]:443 HTTP/1.1\r\nHost: [fd00::1]:443\r\nProxy-Authorization: Basic YW5uOnB3\r\n\r\n";
        assert_eq!((&*head, &*read.unwrap()), (expected, "hello"));

        let (_, read) = connect_with_answer("HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n").await;
        assert_eq!(read.unwrap_err().to_string(), "it answers 403 Forbidden");
    }
}
