//! The cards of one node.

use gatefold_model::{inventory::CardStatus, mode::Mode};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

/// What an administrator has decided about the node's cards.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "gatefold.dev",
    version = "v1alpha1",
    kind = "FpgaNode",
    status = "FpgaNodeStatus",
    category = "gatefold"
)]
#[kube(derive = "PartialEq")]
#[kube(doc = "The FPGA cards of the Node with the same name. The controller creates it, and it goes with its Node.")]
#[kube(
    printcolumn = r#"{"name": "Mode", "type": "string", "jsonPath": ".status.mode"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name": "Cards", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].message"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct FpgaNodeSpec {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct FpgaNodeStatus {
    /// The mode in which the node's free devices are offered.
    pub mode: Option<Mode>,
    pub cards: Vec<CardStatus>,
    /// The number of the agent's report that this status came from. An earlier report never replaces a later one.
    pub report_sequence: i64,
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
