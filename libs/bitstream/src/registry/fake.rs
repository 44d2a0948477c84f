//! A loopback HTTP server that answers as a test tells it to, however wrongly.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::{Access, Reference};

pub enum Answer {
    /// Sends these bytes and closes the connection.
    Close(Vec<u8>),
    /// Sends these bytes and then nothing.
    Hang(Vec<u8>),
    /// Sends these bytes and then one more now and then.
    Trickle(Vec<u8>),
}

pub fn answer(status: u16, headers: &[&str], body: &[u8]) -> Answer {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    Answer::Close([head.as_bytes(), body].concat())
}

pub fn plain() -> Access {
    Access { plain_http: true, ..Access::default() }
}

pub struct Server {
    pub address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `respond` is given the whole request as text.
    pub async fn start(respond: impl Fn(&str) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = server.requests.clone();
        tokio::spawn(async move {
            loop {
                let mut stream = listener.accept().await.unwrap().0;
                let request = read(&mut stream).await;
                let answer = respond(&request);
                requests.lock().push(request);
                tokio::spawn(write(stream, answer));
            }
        });
        server
    }

    pub fn reference(&self) -> Reference {
        format!("{}/fpga/nlb:1", self.address).parse().unwrap()
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }
}

async fn read(stream: &mut TcpStream) -> String {
    let (mut reader, mut request) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut request).await.unwrap() > "\r\n".len() {}
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_string(&mut request).await.unwrap();
    request
}

async fn write(mut stream: TcpStream, answer: Answer) -> std::io::Result<()> {
    let (Answer::Close(bytes) | Answer::Hang(bytes) | Answer::Trickle(bytes)) = &answer;
    stream.write_all(bytes).await?;
    match answer {
        Answer::Close(_) => Ok(()),
        Answer::Hang(_) => std::future::pending().await,
        Answer::Trickle(_) => loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            stream.write_all(b"x").await?;
        },
    }
}
