//! Kubelet replays an old `Allocate` reply at each start, while device nodes renumber and power loss drops functions.

use anyhow::{Context, Result, bail, ensure};
use gatefold_model::{
    card::Card,
    ledger::Allocation,
    offer::{self, Device},
};

use super::Starter;
use crate::scanner;

impl Starter {
    /// Each allocation's card as it is this instant, provided that the reply for it is still true.
    pub(super) async fn verified_cards(&self, allocations: &[Allocation]) -> Result<Vec<Card>> {
        let (node, devices): (_, Vec<_>) =
            (self.node.clone(), allocations.iter().map(|held| held.device.clone()).collect());
        let verified = move |device: &Device| {
            let card = scanner::read(&node, &device.card)
                .with_context(|| format!("card {} has left the node", device.card))?;
            verify(device, &card).map(|()| card)
        };
        tokio::task::spawn_blocking(move || devices.iter().map(verified).collect()).await?
    }
}

fn verify(promised: &Device, card: &Card) -> Result<()> {
    let Device { id, resource, .. } = promised;
    let Some(now) = offer::now(promised, std::slice::from_ref(card)) else {
        let ports = card.ports.iter().filter(|port| promised.ports.contains(&port.number));
        match card.fault.iter().chain(ports.flat_map(|port| &port.fault)).next() {
            Some(fault) => bail!("device {id} is unhealthy: {fault}"),
            None => bail!("device {id} no longer holds what {resource} stands for; delete the pod"),
        }
    };
    ensure!(!promised.nodes.is_empty(), "the agent has lost its record of device {id}; delete the pod");
    ensure!(
        (&promised.nodes, &promised.pci_addresses) == (&now.device.nodes, &now.device.pci_addresses),
        "the container was given {} for device {id}, which is now {}; delete the pod",
        promised.nodes.join(", "),
        now.device.nodes.join(", "),
    );
    Ok(())
}
