//! The status of a mapping.

use anyhow::Result;
use gatefold_crds::{MappingStatus, condition::Readiness};
use gatefold_model::{declaration::Kind, resource};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Resource};

use super::{Subject, write_status};
use crate::state::{
    State,
    tables::{Entry, Key},
};

pub async fn reconcile<K: Resource<DynamicType = ()>>(
    client: &Client,
    state: &State,
    kind: Kind,
    key: &Key,
) -> Result<()> {
    let Some((entry, mut status, readiness)) = assess(state, kind, key) else { return Ok(()) };
    status.conditions = readiness.conditions(entry.revision.generation, &entry.status.conditions, Timestamp::now());
    write_status(client, Subject::of::<K>(&key.namespace, &key.name, &entry.revision), &entry.status, &status).await
}

/// The object, and its status with the conditions apart.
pub fn assess(state: &State, kind: Kind, key: &Key) -> Option<(Entry, MappingStatus, Readiness)> {
    let (entry, owner) = {
        let tables = state.mappings.read();
        (tables.object(kind, key)?.clone(), tables.owner(key).map(|owner| owner.declaration.kind))
    };
    let mut status = MappingStatus::default();
    let readiness = match (&entry.declaration.target, owner) {
        (Err(problem), _) => Readiness::no("Invalid", problem),
        (Ok(_), Some(owner)) if owner != kind => {
            Readiness::no("NameClash", format!("the name belongs to the {owner} {}, which came first", key.name))
        }
        (Ok(target), _) => {
            let devices = state.fleet.devices(target.resource(), target.mode());
            status.quota_key = Some(resource::quota_key(&target.resource()));
            status.resource = Some(target.resource());
            status.matching_devices = Some(devices.total);
            status.healthy_devices = Some(devices.healthy);
            Readiness::yes("Resolved", format!("pods may ask for {}/{}", resource::GATEFOLD_DOMAIN, key.name))
        }
    };
    Some((entry, status, readiness))
}
