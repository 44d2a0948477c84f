//! One controller with the whole fleet on it, and a second that takes over. The API server is real throughout.

use std::{
    array, mem, process,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use gatefold_testbed::{
    Testbed,
    daemons::Daemon,
    ids::{ARRIA10, NLB3},
    manifest::{function, list},
    sandbox::Sandbox,
    wait::within,
};
use serde_json::json;
use tokio::net::TcpStream;

use super::{PATIENCE, control_plane, settle, start};
use crate::{
    api::{self, Api},
    clients::{Agent, Clients, Role},
    https::Connection,
    measure::{Latencies, cpu, megabytes, peak_megabytes, report},
    review::FUNCTION,
};

const WEBHOOKS: usize = 50;
const STALLED: usize = 200;
/// The mappings for the fleet's own cards, which every agent is sent.
const CONCERNING: usize = 100;
const NAMESPACES: usize = 1000;
const PER_NAMESPACE: usize = 100;
const CHANGES: u32 = 100;
/// Half of the mappings in each are changed, which is more than a stream may fall behind.
const BURST_NAMESPACES: usize = 400;

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, control_plane(2, 0))?;
    let controllers = &bed.gatefold()?.controllers;
    let (first, second) = (&controllers.replicas[0], &controllers.replicas[1]);
    second.terminate()?;
    let named = |n: usize, interface: &str, mode| {
        function(&format!("arria10.dcp1.2-function-{n}"), interface, &format!("{n:032x}"), mode)
    };
    bed.kube.apply(&list((1..CONCERNING).map(|n| named(n, ARRIA10, "region"))))?;
    let others = (0..PER_NAMESPACE).map(|n| named(n, &format!("{:032x}", n % 10), ["region", "af"][n % 2]));
    bed.kube.create_namespace("team-0")?.apply(&list(others))?;

    let mut agents = Agent::enrol(&bed, 0..500).await?;
    println!(" 500 agents, {} mappings", CONCERNING + PER_NAMESPACE);
    spread_changes(&bed, &join(&bed, &agents)?, first).await?;

    first.terminate()?;
    copy_namespace(&bed, NAMESPACES - 1).await?;
    restart(first)?;
    for (size, serving, spare) in [(500, first, second), (5000, second, first)] {
        println!(" {size} agents, {} mappings", serving.metric("gatefold_controller_mappings", &[])?);
        agents.extend(Agent::enrol(&bed, agents.len()..size).await?);
        let clients = join(&bed, &agents)?;
        spread_changes(&bed, &clients, serving).await?;
        report_memory("controller", serving)?;
        if size == 500 {
            stall(&bed, &clients, serving).await?;
        }
        restart(spare)?;
        settle(&bed)?;
        fail_over(&bed, &clients, serving, spare).await?;
        report_memory("controller that took over", spare)?;
    }
    Ok(())
}

fn restart(controller: &Daemon) -> Result<()> {
    let begun = Instant::now();
    controller.restart()?;
    within(PATIENCE, "a controller to be ready", || controller.ready())?;
    report("a new controller is ready in", format!("{:.1?}", begun.elapsed()));
    report_memory("controller without streams", controller)
}

fn report_memory(label: &str, controller: &Daemon) -> Result<()> {
    report(label, format!("{:.0} MB, peak {:.0} MB", megabytes(controller.id())?, peak_megabytes(controller.id())?));
    Ok(())
}

/// Copies the mappings of `team-0`, statuses and all, straight into etcd. Creating so many would take minutes.
///
/// Those in mode `region` get a new function each time, which leaves their statuses right.
async fn copy_namespace(bed: &Testbed, copies: usize) -> Result<()> {
    let mut api = Api::connect(&bed.cluster).await?;
    let mut originals = api.get(&api::functions("team-0")).await?;
    let originals = originals["items"].as_array_mut().context("the list has no items")?;
    let socket = TcpStream::connect(bed.cluster.etcd_url.trim_start_matches("http://")).await?;
    socket.set_nodelay(true)?;
    let mut etcd = Connection::over(socket, "/v3/kv/txn").await?;
    for namespace in (1..=copies).map(|n| format!("team-{n}")) {
        let puts = originals.iter_mut().map(|object| {
            let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
            let key = format!("/registry/fpga.intel.com/acceleratorfunctions/{namespace}/{name}");
            object["metadata"] = json!({
                "name": name,
                "namespace": namespace,
                "uid": format!("{:032x}", fastrand::u128(..)),
                "generation": 1,
                "creationTimestamp": object["metadata"]["creationTimestamp"],
            });
            if object["spec"]["mode"] == "region" {
                object["spec"]["afuId"] = format!("{:032x}", fastrand::u128(..)).into();
            }
            let [key, value] = [key, object.to_string()].map(|text| BASE64_STANDARD.encode(text));
            json!({"requestPut": {"key": key, "value": value}})
        });
        etcd.post(json!({"success": Vec::from_iter(puts)}).to_string().into()).await?;
    }
    settle(bed)
}

fn join(bed: &Testbed, agents: &[Agent]) -> Result<Clients> {
    let (begun, mut clients) = (Instant::now(), Clients::of(bed, &bed.gatefold()?.controllers.addresses)?);
    agents.iter().for_each(|agent| clients.add_agent(agent));
    (0..WEBHOOKS).for_each(|_| clients.add_webhook());
    wait_for_snapshots(&clients)?;
    settle(bed)?;
    report("joining, until inventories and labels are written", format!("{:.1?}", begun.elapsed()));
    let inventories = bed.kube.run(&["get", "fpganodes", "--no-headers"])?.lines().count();
    ensure!(inventories == agents.len(), "there are {inventories} FpgaNodes");
    Ok(clients)
}

fn wait_for_snapshots(clients: &Clients) -> Result<()> {
    within(PATIENCE, "every client to have its snapshot", || {
        let count = clients.tally.in_step.lock().len();
        ensure!(count == clients.count(), "{count} have");
        Ok(())
    })?;
    for (cause, count) in mem::take(&mut *clients.tally.failures.lock()) {
        report(format!("{count} sessions ended with"), cause);
    }
    Ok(())
}

fn wait_for_arrivals(clients: &Clients) -> Result<Vec<(Role, Instant)>> {
    within(PATIENCE, "every client to be told", || {
        let mut arrivals = clients.tally.arrivals.lock();
        ensure!(arrivals.len() == clients.count(), "{} were", arrivals.len());
        Ok(mem::take(&mut *arrivals))
    })
}

/// Changes a mapping that concerns everyone. The clock starts before the write, and so before the watch event.
async fn spread_change(api: &mut Api, clients: &Clients) -> Result<Vec<(Role, Duration)>> {
    let patch = json!({"spec": {"afuId": format!("{:.24}{:08x}", NLB3, fastrand::u32(..))}});
    let begun = Instant::now();
    api.merge(&format!("{}/{FUNCTION}", api::functions("team")), &patch).await?;
    Ok(wait_for_arrivals(clients)?.into_iter().map(|(role, arrival)| (role, arrival - begun)).collect())
}

async fn spread_changes(bed: &Testbed, clients: &Clients, controller: &Daemon) -> Result<()> {
    let (mut api, mut delays) = (Api::connect(&bed.cluster).await?, Vec::new());
    let before = cpu(controller.id())?;
    for _ in 0..CHANGES {
        delays.extend(spread_change(&mut api, clients).await?);
    }
    for role in [Role::Agent, Role::Webhook] {
        let latencies = Latencies(delays.iter().filter(|(own, _)| *own == role).map(|(_, delay)| *delay).collect());
        let longest = latencies.percentile_ms(100);
        report(format!("from a write to each {role:?}"), format!("{latencies}, at most {longest:.0} ms"));
    }
    report("controller's CPU for a change", format!("{:.1?}", (cpu(controller.id())? - before) / CHANGES));
    Ok(())
}

async fn stall(bed: &Testbed, clients: &Clients, controller: &Daemon) -> Result<()> {
    let before = megabytes(controller.id())?;
    let growth = || anyhow::Ok(format!("{:.2} MB each", (megabytes(controller.id())? - before) / STALLED as f64));
    let mut stalled = Clients::of(bed, &bed.gatefold()?.controllers.addresses)?;
    (0..STALLED).for_each(|_| stalled.add_stalled_webhook());
    wait_for_arrivals(&stalled)?;
    sleep(Duration::from_secs(2));
    report(format!("{STALLED} subscribers that stop reading"), growth()?);
    copy_namespace(bed, BURST_NAMESPACES).await?;
    clients.tally.arrivals.lock().clear();
    report(format!("the same, after {} changes", BURST_NAMESPACES * PER_NAMESPACE / 2), growth()?);
    spread_changes(bed, clients, controller).await
}

async fn fail_over(bed: &Testbed, clients: &Clients, serving: &Daemon, spare: &Daemon) -> Result<()> {
    let (mut api, api_server) = (Api::connect(&bed.cluster).await?, bed.cluster.api_server.id());
    let mut counts = async || anyhow::Ok((api.requests_served("").await?, api.requests_served("reviews\"").await?));
    let cpus = || anyhow::Ok([cpu(api_server)?, cpu(spare.id())?, cpu(process::id())?]);
    let (before, cpus_before, begun) = (counts().await?, cpus()?, Instant::now());
    clients.tally.in_step.lock().clear();
    clients.tally.mappings_in_snapshots.store(0, Relaxed);
    serving.kill()?;
    wait_for_snapshots(clients)?;
    let mappings = clients.tally.mappings_in_snapshots.load(Relaxed);
    let (took, cpus_after) = (begun.elapsed(), cpus()?);
    report("all in step after a kill", format!("{took:.1?}, {mappings} mappings sent"));
    let [api_server, controller, own] = array::from_fn(|index| cpus_after[index] - cpus_before[index]);
    report("CPU meanwhile", format!("API server {api_server:.1?}, controller {controller:.1?}, clients {own:.1?}"));
    // The Lease may outlast the reconnecting, and a new leader has work of its own.
    spare.wait_for_metric("gatefold_controller_leader", &[], 1.0)?;
    settle(bed)?;
    let after = counts().await?;
    let (requests, reviews) = (after.0 - before.0, after.1 - before.1);
    report(
        "API requests until it leads and is idle",
        format!("{requests}, of which {reviews} token and access reviews"),
    );
    spread_change(&mut api, clients).await.map(drop)
}
