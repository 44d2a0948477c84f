//! The statuses of the pools.

use std::collections::BTreeMap;

use anyhow::Result;
use gatefold_crds::{FpgaPool, FpgaPoolStatus, PoolConflict, PoolResource, condition::Readiness};
use k8s_openapi::jiff::Timestamp;
use kube::Client;

use super::{Subject, write_status};
use crate::state::{State, fleet::View, pools::Pool};

const MAX_NODES_LISTED: usize = 32;
const MAX_RESOURCES_LISTED: usize = 64;

/// All together, since one node bears on every pool that wants it.
pub async fn reconcile(client: &Client, state: &State) -> Result<()> {
    let pools = state.pools.all();
    let views = if pools.is_empty() { BTreeMap::new() } else { state.fleet.views() };
    let mut outcome = Ok(());
    for pool in pools.values() {
        let subject = Subject::of::<FpgaPool>("", &pool.name, &pool.revision);
        outcome =
            write_status(client, subject, &pool.status, &status(pool, &views, Timestamp::now())).await.and(outcome);
    }
    outcome
}

fn status(pool: &Pool, views: &BTreeMap<String, View>, now: Timestamp) -> FpgaPoolStatus {
    let mut status = FpgaPoolStatus::default();
    let mut resources = BTreeMap::new();
    for (name, view, node) in views.iter().filter_map(|(name, view)| Some((name, view, view.node.as_ref()?))) {
        match node.pool() {
            Some(owner) if owner == pool.name => {
                status.nodes += 1;
                status.ready_nodes += u32::from(node.ready);
                for device in view.devices() {
                    let none = || PoolResource { name: device.resource.clone(), devices: 0, healthy_devices: 0 };
                    let resource = resources.entry(&device.resource).or_insert_with(none);
                    resource.devices += 1;
                    resource.healthy_devices += u32::from(device.health.healthy && node.ready);
                }
            }
            Some(owner) if pool.wants(name, node) => {
                status.conflicts.push(PoolConflict { node: name.clone(), owner: owner.to_owned() })
            }
            _ => {}
        }
    }
    let named = pool.spec.iter().flat_map(|spec| &spec.nodes);
    status.absent_nodes =
        named.filter(|name| views.get(*name).is_none_or(|view| view.node.is_none())).cloned().collect();
    status.absent_nodes.sort();

    let readiness = match (&status.conflicts[..], &status.absent_nodes[..]) {
        _ if pool.spec.is_none() => Readiness::no("Invalid", "the object cannot be read"),
        (conflicts @ [PoolConflict { node, owner }, ..], _) => Readiness::no(
            "NodeConflict",
            format!("other pools have {} of its nodes; {node} is in {owner}", conflicts.len()),
        ),
        (_, absent @ [node, ..]) => {
            Readiness::no("NodeNotFound", format!("{} named node(s) do not exist, such as {node}", absent.len()))
        }
        _ => Readiness::yes("Selected", format!("{} of {} nodes are ready", status.ready_nodes, status.nodes)),
    };
    status.conditions = readiness.conditions(pool.revision.generation, &pool.status.conditions, now);
    status.resources = resources.into_values().take(MAX_RESOURCES_LISTED).collect();
    status.conflicts.truncate(MAX_NODES_LISTED);
    status.absent_nodes.truncate(MAX_NODES_LISTED);
    status
}
