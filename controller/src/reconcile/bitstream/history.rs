//! Which superseded files no pod needs any longer.

use std::collections::BTreeSet;

use gatefold_crds::{Bitstream, Superseded};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, Client, api::ListParams};

use crate::{
    feed,
    state::{State, tables::Key},
};

/// A pod that was admitted just before the tag moved may not be stored yet. The API server takes up to 34 s.
const GRACE_SECONDS: i64 = 60;

pub async fn unused(client: &Client, state: &State, key: &Key, bitstream: &Bitstream) -> kube::Result<Vec<Superseded>> {
    let history = bitstream.status.iter().flat_map(|status| &status.history);
    let old_enough = |superseded: &&Superseded| {
        Timestamp::now().as_second() - superseded.superseded_at.0.as_second() >= GRACE_SECONDS
    };
    let mut unused: Vec<_> = history.filter(old_enough).cloned().collect();
    let mut namespaces: BTreeSet<_> = state.mappings.read().shared_with(key).into_iter().map(str::to_owned).collect();
    namespaces.insert(key.namespace.clone());
    while let Some(namespace) = namespaces.pop_first().filter(|_| !unused.is_empty()) {
        let unfinished = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let (pinned, _) = feed::list(&Api::namespaced(client.clone(), &namespace), unfinished, pinned_digests).await?;
        unused.retain(|superseded| !pinned.iter().flatten().any(|digest| *digest == superseded.version.digest));
    }
    Ok(unused)
}

fn pinned_digests(pod: Pod) -> Vec<gatefold_model::id::Digest> {
    let containers = pod
        .spec
        .into_iter()
        .flat_map(|spec| spec.containers.into_iter().chain(spec.init_containers.unwrap_or_default()));
    let variables = containers.flat_map(|container| container.env.unwrap_or_default());
    variables
        .filter(|variable| variable.name.starts_with("FPGA_BITSTREAM_"))
        .filter_map(|variable| variable.value?.parse().ok())
        .collect()
}
