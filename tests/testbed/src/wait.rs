//! Waiting for a condition, and watching that one lasts.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// Generous, since only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Most probes start a kubectl. Spacing them by their cost keeps waiting suites from starving the working ones.
fn pause(wait_began: Instant, probe_began: Instant) {
    let pause = (probe_began.elapsed() * 3).max(wait_began.elapsed() / 8);
    sleep(pause.clamp(Duration::from_millis(100), Duration::from_secs(1)));
}

/// Retries `probe` until it succeeds.
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Result<T>) -> Result<T> {
    within(PATIENCE, what, probe)
}

/// Retries `probe` until it returns `expected`.
pub fn eventually_eq<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    expected: E,
    mut probe: impl FnMut() -> Result<T>,
) -> Result<()> {
    eventually(what, || {
        let actual = probe()?;
        ensure!(actual == expected, "got {actual:?}, expected {expected:?}");
        Ok(())
    })
}

/// Retries `probe` until it succeeds or `limit` has passed.
pub fn within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        let began = Instant::now();
        match probe() {
            Err(_) if start.elapsed() < limit => pause(start, began),
            outcome => return outcome.with_context(|| format!("waited {limit:?} for {what}")),
        }
    }
}

/// Requires `probe` to succeed again and again for `period`.
pub fn consistently(period: Duration, what: &str, mut probe: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        let began = Instant::now();
        probe().with_context(|| format!("after {:.1?}, it no longer held that {what}", start.elapsed()))?;
        if start.elapsed() >= period {
            return Ok(());
        }
        pause(start, began);
    }
}
