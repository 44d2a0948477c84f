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
    let mut at_rest = Vec::from_iter([&floor, &ours, &full].into_iter().chain(&peer).map(Paced::new));
    let mut in_churn = Paced::new(&full);
    for _ in 0..ROUNDS {
        for paced in &mut at_rest {
            paced.run_round(rate).await?;
        }
        tokio::try_join!(in_churn.run_round(rate), large.churn(LATENCY_ROUND))?;
    }
    at_rest.iter().for_each(|paced| paced.report(&paced.subject.name));
    in_churn.report("100,000 mappings, 1,000 changes a second");
    Ok(())
}

/// A subject at a set rate.
struct Paced<'a> {
    subject: &'a Subject,
    rounds: Vec<Latencies>,
    cpu: Duration,
}

impl<'a> Paced<'a> {
    fn new(subject: &'a Subject) -> Self {
        Self { subject, rounds: Vec::new(), cpu: Duration::ZERO }
    }

    async fn run_round(&mut self, rate: u32) -> Result<()> {
        let Subject { load, pid, .. } = self.subject;
        let (connections, before) = (load.connections().await?, measure::cpu(*pid)?);
        self.rounds.push(load.paced_on(connections, rate, LATENCY_ROUND).await?);
        self.cpu += measure::cpu(*pid)? - before;
        Ok(())
    }

    fn report(&self, name: &str) {
        let all = Latencies(self.rounds.iter().flat_map(|round| round.0.clone()).collect());
        let usual_p99 = median(self.rounds.iter().map(|round| round.percentile_ms(99)));
        let cpu = self.cpu.as_secs_f64() * 1e6 / all.0.len() as f64;
        report(format!("paced: {name}"), format!("{all}; the median round's p99 {usual_p99:.2} ms; CPU {cpu:.0} µs"));
    }
}
