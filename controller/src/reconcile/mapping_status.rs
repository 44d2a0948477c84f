//! The status of a mapping.

use anyhow::Result;
use gatefold_crds::{AcceleratorFunction, FpgaRegion, MappingStatus, condition::Readiness};
use gatefold_model::{declaration::Kind, mapping::Target, resource};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, api::ApiResource};

use super::{Subject, write_status};
use crate::state::{
    State,
    fleet::DeviceCount,
    mappings::{Entry, Key},
};

pub async fn reconcile(client: &Client, state: &State, kind: Kind, key: &Key) -> Result<()> {
    let found = state.mappings.read().object(kind, key).map(|(entry, owner)| (entry.clone(), owner));
    let Some((entry, owner)) = found else { return Ok(()) };
    let status =
        status(&entry, owner, |target| state.fleet.devices(target.resource(), Some(target.mode())), Timestamp::now());
    let resource = match kind {
        Kind::AcceleratorFunction => ApiResource::erase::<AcceleratorFunction>(&()),
        Kind::FpgaRegion => ApiResource::erase::<FpgaRegion>(&()),
    };
    let resource_version = entry.resource_version.as_deref();
    let subject = Subject { resource, namespace: Some(&key.namespace), name: &key.name, resource_version };
    write_status(client, subject, &entry.status, &status).await
}

fn status(entry: &Entry, owner: Option<Kind>, count: impl Fn(&Target) -> DeviceCount, now: Timestamp) -> MappingStatus {
    let mut status = MappingStatus::default();
    let name = &entry.declaration.name;
    let readiness = match (&entry.declaration.target, owner) {
        (Err(problem), _) => Readiness::no("Invalid", problem),
        (Ok(_), Some(owner)) if owner != entry.declaration.kind => {
            Readiness::no("NameClash", format!("the name belongs to the {owner} {name}, which came first"))
        }
        (Ok(target), _) => {
            let devices = count(target);
            status.quota_key = Some(resource::quota_key(&target.resource()));
            status.resource = Some(target.resource());
            status.matching_devices = Some(devices.total);
            status.healthy_devices = Some(devices.healthy);
            Readiness::yes("Resolved", format!("pods may ask for {}/{name}", resource::GATEFOLD_DOMAIN))
        }
    };
    status.conditions = readiness.conditions(entry.generation, &entry.status.conditions, now);
    status
}
