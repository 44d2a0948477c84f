//! A stable name for any resource.

use gatefold_model::{declaration::Kind, mapping::Target};
use kube::{CustomResource, KubeSchema};
use serde::{Deserialize, Serialize};

use crate::{Mapping, MappingStatus, schema};

/// What the name stands for.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(group = "gatefold.dev", version = "v1alpha1", kind = "FpgaAlias", plural = "fpgaaliases", namespaced)]
#[kube(status = "MappingStatus", category = "gatefold")]
#[kube(doc = "Lets the pods of its namespace ask for a resource by this object's name, whatever nodes call it.")]
#[kube(validation = schema::mapping_name_rule())]
#[kube(
    printcolumn = r#"{"name": "Resource", "type": "string", "jsonPath": ".spec.resource"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name": "Devices", "type": "integer", "jsonPath": ".status.matchingDevices"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct FpgaAliasSpec {
    /// An extended resource as nodes advertise it, other than a region.
    #[schemars(regex(pattern = schema::RESOURCE_PATTERN))]
    #[x_kube(validation = schema::card_resource_rule())]
    pub resource: String,
}

impl Mapping for FpgaAlias {
    const KIND: Kind = Kind::FpgaAlias;

    fn target(&self) -> Result<Target, String> {
        Target::alias(&self.spec.resource).map_err(|error| error.to_string())
    }

    fn mapping_status(&self) -> Option<&MappingStatus> {
        self.status.as_ref()
    }
}
