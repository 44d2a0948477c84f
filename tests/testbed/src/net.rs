//! Loopback addresses, and plain HTTP to probes and metrics.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};

/// An address that nothing listens on, and that no other call returns.
pub fn free_address() -> Result<SocketAddr> {
    // Below the ephemeral range, so that no outgoing connection takes a port while its server restarts.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(fastrand::u16(15_000..28_000)));
    (0..1000)
        .map(|_| SocketAddr::from((Ipv4Addr::LOCALHOST, NEXT.fetch_add(1, Ordering::Relaxed))))
        .find(|address| TcpListener::bind(address).is_ok())
        .context("no port is free on loopback")
}

/// Returns the body of a 200 response. Any other is an error that holds the status and the body.
pub fn get(address: SocketAddr, path: &str) -> Result<String> {
    let request = ureq::get(format!("http://{address}{path}")).config();
    let request = request.proxy(None).http_status_as_error(false).timeout_global(Some(Duration::from_secs(2)));
    let mut response = request.build().call().with_context(|| format!("GET {address}{path}"))?;
    let body = response.body_mut().read_to_string()?;
    ensure!(response.status() == 200, "GET {address}{path}: {}: {}", response.status(), body.trim());
    Ok(body)
}

/// The sum of the samples of the metric `name` that carry all of `labels`. It is an error if there are none.
pub fn metric(address: SocketAddr, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
    let mut sum = None;
    for line in get(address, "/metrics")?.lines() {
        let Some(rest) = line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' '])) else { continue };
        let (present, value) = rest.rsplit_once(' ').context("a sample has no value")?;
        let present = present.replacen('{', ",", 1);
        if labels.iter().all(|(label, value)| present.contains(&format!(",{label}=\"{value}\""))) {
            *sum.get_or_insert(0.0) += value.parse::<f64>()?;
        }
    }
    sum.with_context(|| format!("{address} has no sample of {name} with {labels:?}"))
}
