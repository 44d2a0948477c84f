//! Kubelet's device plugin API, for one resource.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
};

use futures::{StreamExt, stream::BoxStream};
use gatefold_model::offer::{self, Device};
use gatefold_proto::device_plugin::{
    AllocateRequest, AllocateResponse, ContainerAllocation, ContainerChoice, DeviceIds, DeviceList, DeviceNode, Empty,
    Mount, Options, PreferenceRequest, PreferenceResponse, device_plugin_server::DevicePlugin,
};
use gatefold_service::client::describe;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};

use super::endpoint::{Attempt, Endpoint};

const ADDRESSES_VARIABLE: &str = "FPGA_PCI_ADDRESSES";
const XCLBIN_VARIABLE: &str = "FPGA_XCLBIN_DIR";
const XCLBIN_ROOT: &str = "/run/gatefold/xclbins";

pub struct Service {
    pub endpoint: Arc<Endpoint>,
    pub attempt: Arc<Attempt>,
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Result<Response<Options>, Status> {
        Ok(Response::new(Options { pre_start_required: true, get_preferred_allocation_available: true }))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Result<Response<Self::ListAndWatchStream>, Status> {
        self.attempt.stream_opened.notify_one();
        // The stream and the attempt end together, whichever goes first.
        let end_with_stream = self.attempt.ended.clone().drop_guard();
        let lists = WatchStream::new(self.endpoint.devices.subscribe())
            .take_until(self.attempt.ended.clone().cancelled_owned());
        let stream = lists.map(move |devices| {
            let _ = &end_with_stream;
            Ok(DeviceList { devices })
        });
        Ok(Response::new(stream.boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferenceRequest>,
    ) -> Result<Response<PreferenceResponse>, Status> {
        let devices = self.endpoint.node.open_devices();
        let choose = |choice: &ContainerChoice| {
            let is_open =
                |device: &&Device| choice.available.contains(&device.id) || choice.required.contains(&device.id);
            let available: Vec<_> = devices.iter().filter(is_open).collect();
            let chosen = offer::prefer(&available, &choice.required, choice.count.try_into().unwrap_or(0));
            DeviceIds { ids: chosen.into_iter().map(|device| device.id.clone()).collect() }
        };
        Ok(Response::new(PreferenceResponse { containers: request.get_ref().containers.iter().map(choose).collect() }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Result<Response<AllocateResponse>, Status> {
        let Endpoint { node, resource, .. } = &*self.endpoint;
        let allocate = |container: &DeviceIds| {
            let (devices, xclbin_dir) = node.allocate(resource, &container.ids)?;
            Ok(allocation(resource, &devices, xclbin_dir.map(|name| node.xclbin_dirs.host_path(&name))))
        };
        let containers = tokio::task::block_in_place(|| {
            request.get_ref().containers.iter().map(allocate).collect::<anyhow::Result<_>>()
        });
        Ok(Response::new(AllocateResponse { containers: containers.map_err(refusal)? }))
    }

    async fn pre_start_container(&self, request: Request<DeviceIds>) -> Result<Response<Empty>, Status> {
        self.endpoint.starter.prepare(&self.endpoint.resource, &request.get_ref().ids).await.map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }
}

/// Kubelet puts the message in the pod's events.
fn refusal(error: anyhow::Error) -> Status {
    Status::failed_precondition(describe(&error))
}

fn allocation(resource: &str, devices: &[Device], xclbin_dir: Option<PathBuf>) -> ContainerAllocation {
    let addresses: BTreeSet<_> = devices.iter().flat_map(|device| &device.pci_addresses).map(String::as_str).collect();
    let addresses = Vec::from_iter(addresses).join(",");
    // Kubelet asks once for each resource and keeps only the first value of a name, so each also gets a name of its own.
    let name = resource.split_once('/').map_or(resource, |(_, name)| name);
    let suffix: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' }).collect();
    let mount = xclbin_dir.map(|host_path| Mount {
        container_path: format!("{XCLBIN_ROOT}/{name}"),
        host_path: host_path.display().to_string(),
        read_only: true,
    });
    let variables = [(ADDRESSES_VARIABLE, &addresses)]
        .into_iter()
        .chain(mount.as_ref().map(|mount| (XCLBIN_VARIABLE, &mount.container_path)));
    let envs: HashMap<_, _> = variables
        .flat_map(|(name, value)| [name.to_owned(), format!("{name}_{suffix}")].map(|name| (name, value.clone())))
        .collect();
    let paths: BTreeSet<_> = devices.iter().flat_map(|device| &device.nodes).collect();
    let node = |path: &String| DeviceNode {
        container_path: path.clone(),
        host_path: path.clone(),
        permissions: "rw".to_owned(),
    };
    ContainerAllocation { envs, mounts: mount.into_iter().collect(), devices: paths.into_iter().map(node).collect() }
}
