//! Locks and resets ports.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use gatefold_device::Error;
use gatefold_model::{
    card::{Card, Fault, Reason},
    ledger::Allocation,
    mode::Mode,
};
use gatefold_service::client::describe;
use tokio::sync::OwnedMutexGuard;
use tracing::{debug, info};

use super::Starter;
use crate::settings::BetweenTenants;

const TEND_INTERVAL: Duration = Duration::from_secs(10);

impl Starter {
    /// Always in one order, so that two containers cannot wait for each other.
    pub(super) async fn lock_ports(&self, allocations: &[Allocation]) -> Vec<OwnedMutexGuard<()>> {
        let devices = allocations.iter().map(|allocation| &allocation.device);
        let ports: BTreeSet<_> =
            devices.flat_map(|device| device.ports.iter().map(|port| (&device.card, *port))).collect();
        let mut guards = Vec::new();
        for (card, port) in ports {
            guards.push(self.node.port_lock(card, port).lock_owned().await);
        }
        guards
    }

    /// A port that cannot be reset is unhealthy until it can. One that is merely still open is not.
    pub(super) async fn reset(&self, card: &Card, port: u32) -> Result<()> {
        let (host, target) = (self.node.host.clone(), card.clone());
        let result = tokio::task::spawn_blocking(move || host.reset(&target, port)).await?;
        match &result {
            Ok(()) => self.node.mishaps.lock().reset(&card.pci_address, port, None),
            Err(error @ Error::Io { .. }) => {
                self.node.mishaps.lock().reset(&card.pci_address, port, Some(error.to_string()))
            }
            Err(_) => {}
        }
        result.with_context(|| format!("cannot reset port {port} of card {} for its new holder", card.pci_address))
    }

    /// A tenant's function can leave its port's error register set. An unhealthy port gets no new holder, and so would
    /// never be reset, if not here.
    pub async fn tend_idle_ports(&self) {
        loop {
            tokio::time::sleep(TEND_INTERVAL).await;
            let is_af = self.node.inventory.borrow().as_ref().is_none_or(|inventory| inventory.mode == Mode::Af);
            let opens_devices = !is_af || self.between_tenants != BetweenTenants::Driver;
            for card in self.node.cards().into_iter().filter(|_| opens_devices) {
                let curable = |fault: &Fault| matches!(fault.reason, Reason::ErrorRegister | Reason::ResetFailed);
                for port in card.ports.iter().filter(|port| port.fault.as_ref().is_some_and(curable)) {
                    self.reset_if_idle(&card, port.number).await;
                }
            }
        }
    }

    async fn reset_if_idle(&self, card: &Card, port: u32) {
        let Ok(_lock) = self.node.port_lock(&card.pci_address, port).try_lock_owned() else { return };
        // A holder that is still waiting for its first start has nothing there to lose.
        if self.node.ledger().held_ports(&card.pci_address).any(|(held, by)| held == port && by.cleared) {
            return;
        }
        match self.reset(card, port).await {
            Ok(()) => info!(card = card.pci_address, port, "reset an idle port to clear its fault"),
            Err(error) => debug!(error = describe(&error), "an idle port stays unhealthy"),
        }
    }
}
