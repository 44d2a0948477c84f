//! Delays between retries.

use std::time::Duration;

/// Doubles up to a limit. Each delay is jittered, so that a fleet which failed together does not retry together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }
}
