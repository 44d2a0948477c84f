//! A TCP proxy that stands in for a Service, and for a network that loses packets.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use anyhow::Result;
use parking_lot::Mutex;

use crate::net;

#[derive(Clone, Copy)]
pub struct Backend {
    pub address: SocketAddr,
    /// Where `/readyz` says whether the backend may get new connections.
    pub health: Option<SocketAddr>,
}

/// Hands each connection to the next ready backend. It listens for as long as the suite runs.
pub struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    backends: Vec<Backend>,
    turn: AtomicUsize,
    swallows_new: AtomicBool,
    connections: Mutex<Vec<Weak<Connection>>>,
}

struct Connection {
    client: TcpStream,
    swallowed: AtomicBool,
}

impl Proxy {
    pub fn start(backends: Vec<Backend>) -> Result<Self> {
        let address = net::free_address()?;
        let listener = TcpListener::bind(address)?;
        let shared = Arc::new(Shared { backends, ..Shared::default() });
        let proxy = Self { address, shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(client));
            }
        });
        Ok(proxy)
    }

    /// Silently drops all traffic, on open connections and new ones. Neither end sees a close.
    pub fn swallow(&self) {
        self.shared.swallows_new.store(true, SeqCst);
        self.swallow_open_connections();
    }

    /// As [`Self::swallow`], but a client that connects again gets through.
    pub fn swallow_open_connections(&self) {
        for connection in self.shared.connections.lock().iter().filter_map(Weak::upgrade) {
            connection.swallowed.store(true, SeqCst);
        }
    }

    /// Forwards again. Connections that lost traffic cannot go on, and are closed.
    pub fn restore(&self) {
        self.shared.swallows_new.store(false, SeqCst);
        for connection in self.shared.connections.lock().iter().filter_map(Weak::upgrade) {
            if connection.swallowed.swap(false, SeqCst) {
                let _ = connection.client.shutdown(Shutdown::Both);
            }
        }
    }
}

impl Shared {
    fn serve(&self, client: TcpStream) -> io::Result<()> {
        let connection = {
            let mut connections = self.connections.lock();
            let connection = Arc::new(Connection { client, swallowed: self.swallows_new.load(SeqCst).into() });
            connections.retain(|connection| connection.strong_count() > 0);
            connections.push(Arc::downgrade(&connection));
            connection
        };
        let Connection { client, swallowed } = &*connection;
        if swallowed.load(SeqCst) {
            return io::copy(&mut &*client, &mut io::sink()).map(drop);
        }
        let server = self.connect().ok_or(io::ErrorKind::ConnectionRefused)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| pump(client, &server, swallowed));
            pump(&server, client, swallowed);
        });
        Ok(())
    }

    fn connect(&self) -> Option<TcpStream> {
        let turn = self.turn.fetch_add(1, SeqCst);
        (0..self.backends.len())
            .map(|offset| self.backends[(turn + offset) % self.backends.len()])
            .filter(|backend| backend.health.is_none_or(|health| net::get(health, "/readyz").is_ok()))
            .find_map(|backend| TcpStream::connect(backend.address).ok())
    }
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, swallowed: &AtomicBool) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if !swallowed.load(SeqCst) && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if !swallowed.load(SeqCst) {
        let _ = to.shutdown(Shutdown::Write);
    }
}
