//! The label that tells the scheduler a node's mode.

use anyhow::Result;
use gatefold_model::mode::MODE_LABEL;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, api::Patch};
use serde_json::json;

use super::{patch_params, unless_overtaken};
use crate::state::State;

pub async fn reconcile(client: &Client, state: &State, name: &str) -> Result<()> {
    let view = state.fleet.view(name);
    // Until its agent has reported, a node keeps any label that an autoscaler's template gave it.
    let (Some(node), Some(mode)) = (&view.node, view.status().and_then(|status| status.mode)) else { return Ok(()) };
    if node.mode_label.as_deref() == Some(mode.as_str()) {
        return Ok(());
    }
    let patch = Patch::Merge(json!({"metadata": {"labels": {MODE_LABEL: mode}}}));
    unless_overtaken(Api::<Node>::all(client.clone()).patch_metadata(name, &patch_params(), &patch).await)
}
