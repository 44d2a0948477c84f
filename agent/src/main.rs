//! Gatefold's node agent. It offers the node's cards to kubelet and programs them, with or without a controller.

mod books;
mod delivery;
mod holders;
mod kubelet;
mod metrics;
mod mishaps;
mod node;
mod scanner;
mod settings;
mod start;
mod uplink;
mod xclbin_dirs;

use std::{process::ExitCode, sync::Arc, time::Duration};

use anyhow::Result;
use gatefold_bitstream::Store;

use gatefold_service::{
    client::Controller,
    daemon::{self, Daemon},
};
use tokio::time::MissedTickBehavior;

use crate::{
    books::Books,
    delivery::Delivery,
    kubelet::{Plugins, PodResources},
    node::Node,
    scanner::Scanner,
    settings::Settings,
    start::Starter,
    uplink::Uplink,
};

/// Short enough for a fault to reach kubelet within two seconds.
const SCAN_INTERVAL: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    daemon::main(run)
}

async fn run(settings: Settings, daemon: Daemon) -> Result<()> {
    let host = settings.families.host(&settings.host_root)?;
    let Some(books) = daemon.shutdown.run_until_cancelled(Books::open(&settings.state_dir, &daemon.probes)).await
    else {
        return Ok(());
    };
    let node = Arc::new(Node::new(&settings, books?, host));
    let controller = Controller::new(settings.controller.clone());
    let uplink = Uplink { controller, node_name: settings.node_name.clone() };
    let pods = PodResources::new(&settings.pod_resources_socket);
    let delivery = Arc::new(Delivery::new(&settings, node.clone(), uplink.clone(), &daemon.metrics)?);
    let starter = Arc::new(Starter::new(
        &settings,
        node.clone(),
        pods.clone(),
        uplink.clone(),
        delivery.clone(),
        &daemon.metrics,
    ));
    let plugins = Plugins::new(&settings.device_plugin_dir, node.clone(), starter.clone(), &daemon)?;

    uplink.controller.export(&daemon.metrics);
    metrics::export(&daemon.metrics, &node, Store::new(&settings.bitstream_dir));

    tokio::select! {
        biased;
        result = advertise(&node, plugins, &daemon) => result?,
        () = daemon.shutdown.cancelled() => {}
        () = holders::follow(&node, &pods, &uplink) => {}
        () = uplink.sync(&node) => {}
        () = delivery.prefetch() => {}
        () = starter.tend_idle_ports() => {}
    }
    starter.finish().await;
    Ok(())
}

/// Fails only if the very first scan does, which means that the host root is wrong.
async fn advertise(node: &Arc<Node>, mut plugins: Plugins, daemon: &Daemon) -> Result<()> {
    let heartbeat = daemon.probes.heartbeat("the scan", Duration::from_secs(120));
    let mut scanner = Scanner::new(node.clone());
    let mut ticks = tokio::time::interval(SCAN_INTERVAL);
    // Never two steps in a rush: kubelet needs the time between them to hear that a name was withdrawn.
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        heartbeat.beat();
        plugins.publish(&node.replan(scanner.scan().await?));
    }
}
