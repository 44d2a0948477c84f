//! Which superseded files no pod needs any longer.

use std::collections::BTreeSet;

use gatefold_crds::{Bitstream, Superseded};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, Client, api::ListParams};

use crate::{
    feed,
    state::{State, tables::Key},
};

pub async fn unused(client: &Client, state: &State, key: &Key, bitstream: &Bitstream) -> kube::Result<Vec<Superseded>> {
    let history = bitstream.status.iter().flat_map(|status| &status.history);
    let mut unused: Vec<_> =
        history.filter(|superseded| !superseded.was_on_offer_at(Timestamp::now())).cloned().collect();
    let mut namespaces: BTreeSet<_> = state.mappings.read().shared_with(key).into_iter().map(str::to_owned).collect();
    namespaces.insert(key.namespace.clone());
    while let Some(namespace) = namespaces.pop_first().filter(|_| !unused.is_empty()) {
        let unfinished = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let (pinned, _) = feed::list(&Api::namespaced(client.clone(), &namespace), unfinished, pinned_digests).await?;
        for (created, digests) in pinned {
            unused.retain(|superseded| {
                !(digests.contains(&superseded.version.digest) && superseded.was_on_offer_at(created))
            });
        }
    }
    Ok(unused)
}

/// With the time of the pod's creation.
fn pinned_digests(pod: Pod) -> (Timestamp, Vec<gatefold_model::id::Digest>) {
    let created = pod.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default();
    let containers = pod
        .spec
        .into_iter()
        .flat_map(|spec| spec.containers.into_iter().chain(spec.init_containers.unwrap_or_default()));
    let variables = containers.flat_map(|container| container.env.unwrap_or_default());
    let pinning = variables.filter(|variable| variable.name.starts_with("FPGA_BITSTREAM_"));
    (created, pinning.filter_map(|variable| variable.value?.parse().ok()).collect())
}
