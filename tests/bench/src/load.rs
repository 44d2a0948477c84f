//! Sends reviews: as fast as they are answered, or at a set rate.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::{
    sync::{Mutex, mpsc},
    task::JoinSet,
};

use crate::{
    https::{Connection, Endpoint},
    measure::Latencies,
};

const CONNECTIONS: usize = 16;

#[derive(Clone)]
pub struct Load {
    pub endpoint: Endpoint,
    /// Each request is one of these, at random.
    pub reviews: Arc<[Bytes]>,
    /// What every answer must say.
    pub allowed: bool,
}

impl Load {
    /// Returns the number of reviews that were answered.
    pub async fn flat_out(&self, period: Duration) -> Result<u32> {
        self.flat_out_on(self.connections().await?, period).await
    }

    pub async fn flat_out_on(&self, connections: Vec<Connection>, period: Duration) -> Result<u32> {
        let (end, mut senders) = (Instant::now() + period, JoinSet::new());
        for mut connection in connections {
            let this = self.clone();
            senders.spawn(async move {
                let mut count = 0;
                while Instant::now() < end {
                    this.send(&mut connection).await?;
                    count += 1;
                }
                Ok(count)
            });
        }
        senders.join_all().await.into_iter().sum()
    }

    /// Requests are issued whether or not earlier ones were answered, and a wait for a free connection counts.
    pub async fn paced(&self, per_second: u32, period: Duration) -> Result<Latencies> {
        self.paced_on(self.connections().await?, per_second, period).await
    }

    pub async fn paced_on(&self, connections: Vec<Connection>, per_second: u32, period: Duration) -> Result<Latencies> {
        let (issue, issued) = mpsc::unbounded_channel::<Instant>();
        let (issued, mut senders) = (Arc::new(Mutex::new(issued)), JoinSet::new());
        for mut connection in connections {
            let (this, issued) = (self.clone(), issued.clone());
            senders.spawn(async move {
                let (mut latencies, next) = (Vec::new(), async || issued.lock().await.recv().await);
                while let Some(time) = next().await {
                    this.send(&mut connection).await?;
                    latencies.push(time.elapsed());
                }
                anyhow::Ok(latencies)
            });
        }
        // A thread, since tokio's timers are no finer than a millisecond.
        thread::spawn(move || {
            let start = Instant::now();
            for due in (0..).map(|n| Duration::from_secs(n) / per_second).take_while(|due| *due < period) {
                thread::sleep(due.saturating_sub(start.elapsed()));
                let _ = issue.send(Instant::now());
            }
        });
        Ok(Latencies(senders.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat()))
    }

    pub async fn send(&self, connection: &mut Connection) -> Result<()> {
        let answer = connection.post(self.reviews[fastrand::usize(..self.reviews.len())].clone()).await?;
        let answer = str::from_utf8(&answer)?;
        ensure!(answer.contains(r#""allowed":true"#) == self.allowed, "an unexpected answer: {answer}");
        Ok(())
    }

    pub async fn connections(&self) -> Result<Vec<Connection>> {
        let mut connections = Vec::new();
        for _ in 0..CONNECTIONS {
            let mut connection = self.endpoint.connect().await?;
            self.send(&mut connection).await?;
            connections.push(connection);
        }
        Ok(connections)
    }
}
