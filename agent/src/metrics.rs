//! The metrics that describe the node's cards.

use std::{collections::BTreeSet, sync::Arc};

use gatefold_bitstream::Store;
use gatefold_model::{
    card::Sensors,
    inventory::DeviceStatus,
    mapping::{Grant, Target},
};

use gatefold_service::metrics::{Metrics, Sample};

use crate::node::Node;

pub fn export(metrics: &Metrics, node: &Arc<Node>, store: Store) {
    let sensor = |name, help, read: fn(&Sensors) -> Option<f64>| {
        let node = node.clone();
        metrics.observe(name, help, move || {
            node.cards()
                .into_iter()
                .filter_map(|card| Some((vec![("card", card.pci_address)], read(&card.sensors)?)))
                .collect()
        });
    };
    sensor("card_temperature_celsius", "The temperature of the FPGA", |sensors| sensors.temperature_celsius);
    sensor("card_power_watts", "The power that the card draws", |sensors| sensors.power_watts);
    sensor("card_error_registers", "Error registers that are not zero", |sensors| {
        Some(sensors.error_registers_set.into())
    });

    let cards = {
        let node = node.clone();
        move || node.inventory.borrow().clone().map(|inventory| inventory.cards).unwrap_or_default()
    };
    let device = |name, help, read: fn(DeviceStatus) -> Sample| {
        let cards = cards.clone();
        metrics.observe(name, help, move || cards().into_iter().flat_map(|card| card.devices).map(read).collect());
    };
    device("device_healthy", "Whether kubelet is told that the device is healthy, and if not, why", |device| {
        let reason = device.health.reason.unwrap_or_default();
        (vec![("device", device.id), ("resource", device.resource), ("reason", reason)], device.health.healthy.into())
    });
    device("device_allocated", "Whether the device is handed out, and to whom", |device| {
        let (namespace, pod, container) = device.holder.map(|h| (h.namespace, h.pod, h.container)).unwrap_or_default();
        // Not `namespace` and `pod`, which Prometheus gives to the agent's own.
        let holder = [("holder_namespace", namespace), ("holder_pod", pod), ("holder_container", container)];
        ([&[("device", device.id)][..], &holder].concat(), device.allocated.into())
    });
    metrics.observe("card_healthy", "Whether the card and its ports are free of faults, and if not, why", move || {
        let sample = |card: gatefold_model::inventory::CardStatus| {
            (
                vec![("card", card.pci_address), ("reason", card.health.reason.unwrap_or_default())],
                card.health.healthy.into(),
            )
        };
        cards().into_iter().map(sample).collect()
    });

    let observed = node.clone();
    metrics.observe_one("agent_mappings", "Mappings that concern this node's cards", move || {
        observed.mappings.read().as_ref().map_or(0.0, |table| table.len() as f64)
    });
    let node = node.clone();
    metrics.observe_one(
        "agent_missing_bitstreams",
        "Functions that pods may ask this node to load, and it lacks",
        move || {
            let mut wanted = BTreeSet::new();
            for (_, _, target) in node.mappings.read().iter().flat_map(|table| table.namespaces.after("", "")) {
                if let Target::Orchestrated(grant @ Grant { digest: None, .. }) = **target {
                    wanted.insert(grant);
                }
            }
            wanted.iter().filter(|grant| !store.contains(grant.interface, grant.afu)).count() as f64
        },
    );
}
