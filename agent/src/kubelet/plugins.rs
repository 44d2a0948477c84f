//! One device plugin for each resource name that the node has devices for.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use gatefold_model::offer::Offer;
use gatefold_proto::device_plugin::{Device, NumaNode, Topology};
use gatefold_service::{daemon::Daemon, watch::send_if_different};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::endpoint::{Endpoint, SOCKET_PREFIX, socket_name};
use crate::{node::Node, start::Starter};

/// Linux keeps a socket's path in 108 bytes, with a final NUL.
const MAX_SOCKET_PATH: usize = 107;
/// A plugin without devices outlasts this many scans, so that kubelet has its empty list before the socket closes.
const EMPTY_SCANS: u32 = 3;

struct Plugin {
    endpoint: Arc<Endpoint>,
    empty_scans: u32,
    _task: AbortOnDropHandle<()>,
}

pub struct Plugins {
    directory: PathBuf,
    node: Arc<Node>,
    starter: Arc<Starter>,
    registrations: Counter,
    /// `None` before the first scan.
    running: Arc<Mutex<Option<BTreeMap<String, Plugin>>>>,
}

impl Plugins {
    pub fn new(directory: &Path, node: Arc<Node>, starter: Arc<Starter>, daemon: &Daemon) -> Result<Self> {
        check_length(directory)?;
        remove_dead_sockets(directory);
        let running = Arc::new(Mutex::new(None::<BTreeMap<String, Plugin>>));
        let probed = Arc::downgrade(&running);
        daemon.probes.ready_unless(move || match &*probed.upgrade()?.lock() {
            None => Some("the cards have not been scanned yet".to_owned()),
            Some(plugins) => plugins.values().find_map(|plugin| plugin.endpoint.trouble.lock().clone()),
        });
        let registrations =
            daemon.metrics.add("agent_registrations", "Times that a resource was registered with kubelet");
        Ok(Self { directory: directory.to_owned(), node, starter, registrations, running })
    }

    pub fn publish(&mut self, offers: &[Offer]) {
        let mut lists = BTreeMap::<&str, Vec<Device>>::new();
        for offer in offers {
            lists.entry(&offer.device.resource).or_default().push(device(offer));
        }
        let mut running = self.running.lock();
        let running = running.get_or_insert_default();
        running.retain(|resource, plugin| {
            let list = lists.remove(&**resource).unwrap_or_default();
            plugin.empty_scans = if list.is_empty() { plugin.empty_scans + 1 } else { 0 };
            send_if_different(&plugin.endpoint.devices, list);
            plugin.empty_scans <= EMPTY_SCANS
        });
        running.extend(lists.into_iter().map(|(resource, list)| (resource.to_owned(), self.start(resource, list))));
    }

    fn start(&self, resource: &str, devices: Vec<Device>) -> Plugin {
        let endpoint = Arc::new(Endpoint {
            resource: resource.to_owned(),
            devices: watch::Sender::new(devices),
            trouble: Mutex::new(Some(format!("{resource} is not registered with kubelet yet"))),
            node: self.node.clone(),
            starter: self.starter.clone(),
        });
        let task = tokio::spawn(endpoint.clone().stay_registered(self.directory.clone(), self.registrations.clone()));
        Plugin { endpoint, empty_scans: 0, _task: AbortOnDropHandle::new(task) }
    }
}

fn device(offer: &Offer) -> Device {
    Device {
        id: offer.device.id.clone(),
        health: if offer.fault.is_none() { "Healthy" } else { "Unhealthy" }.to_owned(),
        topology: offer.device.numa_node.map(|id| Topology { nodes: vec![NumaNode { id: id.into() }] }),
    }
}

fn check_length(directory: &Path) -> Result<()> {
    let longest = MAX_SOCKET_PATH - "/".len() - socket_name().len();
    ensure!(
        directory.as_os_str().len() <= longest,
        "the device plugin directory {} is too long: a socket's path holds {MAX_SOCKET_PATH} bytes, which leaves it {longest}",
        directory.display()
    );
    Ok(())
}

/// An agent that was killed leaves its sockets behind.
fn remove_dead_sockets(directory: &Path) {
    let ours = fs::read_dir(directory).into_iter().flatten().flatten();
    for socket in
        ours.filter(|entry| entry.file_name().to_string_lossy().starts_with(SOCKET_PREFIX)).map(|entry| entry.path())
    {
        if UnixStream::connect(&socket).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            let _ = fs::remove_file(socket);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn the_longest_directory_that_is_accepted_can_hold_a_socket() {
        let root = tempfile::tempdir().unwrap();
        let of_length = |length: usize| root.path().join("d".repeat(length - root.path().as_os_str().len() - 1));
        assert!(check_length(&of_length(77)).unwrap_err().to_string().ends_with("107 bytes, which leaves it 76"));
        check_length(&of_length(76)).unwrap();
        fs::create_dir(of_length(76)).unwrap();
        UnixListener::bind(of_length(76).join(socket_name())).unwrap();
    }

    #[test]
    fn only_our_own_dead_sockets_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let [dead, live, foreign] =
            [socket_name(), socket_name(), "other.sock".into()].map(|name| root.path().join(name));
        let _listening = UnixListener::bind(&live).unwrap();
        drop([&dead, &foreign].map(|path| UnixListener::bind(path).unwrap()));
        remove_dead_sockets(root.path());
        assert_eq!([dead, live, foreign].map(|path| path.exists()), [false, true, true]);
    }
}
