//! What a review costs. The subjects take turns in short rounds, so that a noisy spell falls on all of them.

use std::time::Duration;

use anyhow::{Context, Result};
use gatefold_testbed::{cluster::Pki, net, sandbox::Sandbox};
use http::Uri;

use crate::{
    feeder::FedWebhook,
    https::Endpoint,
    load::Load,
    measure::{self, Latencies, median, report},
    review::{FUNCTION, check_translation, review},
};

const ROUNDS: usize = 15;
const CPU_ROUND: Duration = Duration::from_secs(1);
const LATENCY_ROUND: Duration = Duration::from_millis(1500);
/// Reviews a second, if there is no peer to set the pace.
const DEFAULT_RATE: u32 = 2000;

struct Subject {
    name: String,
    pid: u32,
    load: Load,
    microseconds: Vec<f64>,
    rates: Vec<f64>,
}

impl Subject {
    fn new(name: &str, pid: u32, load: Load) -> Self {
        Self { name: name.to_owned(), pid, load, microseconds: Vec::new(), rates: Vec::new() }
    }

    async fn run_round(&mut self) -> Result<()> {
        // Handshakes are no part of a review.
        let (connections, before) = (self.load.connections().await?, measure::cpu(self.pid)?);
        let count = f64::from(self.load.flat_out_on(connections, CPU_ROUND).await?);
        self.microseconds.push((measure::cpu(self.pid)? - before).as_secs_f64() * 1e6 / count);
        self.rates.push(count / CPU_ROUND.as_secs_f64());
        Ok(())
    }

    fn top_rate(&self) -> f64 {
        median(self.rates.iter().copied())
    }

    fn compare(&self, other: &Self) {
        let ratio = median(self.microseconds.iter().zip(&other.microseconds).map(|(own, other)| own / other));
        report(format!("CPU: {} / {}", self.name, other.name), format!("{ratio:.2}"));
    }
}

pub async fn run(sandbox: &Sandbox, peer: Option<(&Uri, u32)>) -> Result<()> {
    let pki = Pki::create(sandbox)?;
    let (small, large) =
        (FedWebhook::start(sandbox, &pki, 20).await?, FedWebhook::start(sandbox, &pki, 100_000).await?);
    let (address, health) = (net::free_address()?, net::free_address()?);
    let flags =
        [format!("--listen={address}"), format!("--cert-dir={}", pki.folder), format!("--health-listen={health}")];
    let responder = sandbox.spawn("gatefold-floor", "gatefold-floor", &flags)?;
    responder.wait_for("the floor", || net::get(health, "/readyz").map(drop))?;

    let size = |workers| review("default", FUNCTION, workers).len();
    let workers = (1..100).find(|&workers| size(workers) >= 10 * size(1)).context("no review is so large")?;
    report("sizes of the reviews", format!("{} and {} bytes", size(1), size(workers)));
    let sent_to = |endpoint| Load { endpoint, ..small.load(1) };
    let mut ours = Subject::new("Gatefold", small.process.id(), small.load(1));
    let mut floor = Subject::new("floor", responder.id(), sent_to(Endpoint::new(address, &pki.ca)?));
    let mut full = Subject::new("100,000 mappings", large.process.id(), large.load(1));
    let mut long = Subject::new("larger review", small.process.id(), small.load(workers));
    let mut peer = match peer {
        Some((url, pid)) => Some(Subject::new("peer", pid, sent_to(small.endpoint.to_peer(url)?))),
        None => None,
    };
    for Subject { name, load, .. } in [&ours, &full, &long].into_iter().chain(&peer) {
        let answer = load.endpoint.connect().await?.post(load.reviews[0].clone()).await?;
        check_translation(&answer).with_context(|| format!("{name} does not translate {FUNCTION}"))?;
    }

    for _ in 0..ROUNDS {
        for subject in [&mut floor, &mut ours, &mut full, &mut long].into_iter().chain(&mut peer) {
            subject.run_round().await?;
        }
    }
    for subject in [&floor, &ours, &full, &long].into_iter().chain(&peer) {
        let (cpu, rate) = (median(subject.microseconds.iter().copied()), subject.top_rate());
        report(format!("CPU: {}", subject.name), format!("{cpu:.1} µs a review, at {rate:.0} a second"));
    }
    peer.iter().for_each(|peer| peer.compare(&ours));
    ours.compare(&floor);
    full.compare(&ours);
    long.compare(&ours);

    let rate = peer.as_ref().map_or(DEFAULT_RATE, |peer| peer.top_rate() as u32 / 2).max(1);
    report("rate for the latencies", format!("{rate} a second"));
    let mut at_rest = Vec::from_iter([&floor, &ours, &full].into_iter().chain(&peer).map(|subject| (subject, vec![])));
    let mut in_churn = Vec::new();
    for _ in 0..ROUNDS {
        for (subject, rounds) in &mut at_rest {
            rounds.push(subject.load.paced(rate, LATENCY_ROUND).await?);
        }
        in_churn.push(tokio::try_join!(full.load.paced(rate, LATENCY_ROUND), large.churn(LATENCY_ROUND))?.0);
    }
    at_rest.iter().for_each(|(subject, rounds)| report_latency(&subject.name, rounds));
    report_latency("100,000 mappings, 1,000 changes a second", &in_churn);
    Ok(())
}

fn report_latency(name: &str, rounds: &[Latencies]) {
    let [p50, p99] = [50, 99].map(|percent| median(rounds.iter().map(|round| round.percentile_ms(percent))));
    report(format!("latency: {name}"), format!("median {p50:.3} ms, p99 {p99:.3} ms"));
}
