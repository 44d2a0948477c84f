//! Asks the controller for mappings as the API server has them now. Each answer costs the API server a few reads, so
//! the questions are rationed, and one namespace cannot use up another's share.

use std::{collections::HashMap, time::Duration};

use gatefold_model::table::{Change, Table};
use gatefold_proto::v1::{ConfirmRequest, mappings_client::MappingsClient};
use gatefold_service::{
    client::{Controller, describe},
    metrics::{Counters, Metrics},
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};
use tracing::debug;

const DEADLINE: Duration = Duration::from_secs(2);
const MAX_CONCURRENT: usize = 16;
/// For each namespace: 10 a second, after a burst of 50.
const INTERVAL: Duration = Duration::from_millis(100);
const BURST: u32 = 50;
const MAX_NAMESPACES: usize = 4096;

pub struct Confirmer {
    controller: Controller,
    ration: Mutex<Ration>,
    slots: Semaphore,
    outcomes: Counters<1>,
}

impl Confirmer {
    pub fn new(controller: Controller, metrics: &Metrics) -> Self {
        let outcomes =
            metrics.add("webhook_confirmations", "Refusals that were to be checked with the controller, by outcome");
        Self { controller, ration: Mutex::default(), slots: Semaphore::new(MAX_CONCURRENT), outcomes }
    }

    /// A table that is complete as far as `resources` in `namespace` go. `None` if the webhook's own must decide.
    pub async fn current_mappings(&self, namespace: &str, resources: &[&str]) -> Option<Table> {
        let count = |outcome| self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        if !self.ration.lock().take(namespace, Instant::now()) {
            count("limited");
            return None;
        }
        let call = async {
            let mut client = MappingsClient::new(self.controller.channel()?);
            let _slot = self.slots.acquire().await?;
            let resources = resources.iter().map(|&resource| resource.to_owned()).collect();
            anyhow::Ok(
                client.confirm(ConfirmRequest { namespace: namespace.to_owned(), resources }).await?.into_inner(),
            )
        };
        match tokio::time::timeout(DEADLINE, call).await.map_err(Into::into).flatten() {
            Ok(response) => {
                count("answered");
                Some(response.mappings.into_iter().map(Change::from).collect())
            }
            Err(error) => {
                count("failed");
                debug!(namespace, error = describe(&error), "cannot confirm a refusal");
                None
            }
        }
    }
}

/// For each namespace that asked lately, the time at which its whole burst is available again.
#[derive(Default)]
struct Ration(HashMap<String, Instant>);

impl Ration {
    fn take(&mut self, namespace: &str, now: Instant) -> bool {
        if self.0.len() >= MAX_NAMESPACES {
            self.0.retain(|_, refilled| *refilled > now);
        }
        let refilled = self.0.get(namespace).map_or(now, |refilled| now.max(*refilled)) + INTERVAL;
        let is_allowed = refilled <= now + INTERVAL * BURST && self.0.len() < MAX_NAMESPACES;
        if is_allowed {
            self.0.insert(namespace.to_owned(), refilled);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_uses_up_only_its_own_namespaces_share() {
        let (mut ration, now) = (Ration::default(), Instant::now());
        assert_eq!((0..1000).filter(|_| ration.take("flood", now)).count(), 50);
        assert!(ration.take("quiet", now));
        assert_eq!((0..1000).filter(|_| ration.take("flood", now + Duration::from_secs(1))).count(), 10);
    }

    #[test]
    fn the_memory_of_namespaces_is_bounded_and_fades() {
        let (mut ration, now) = (Ration::default(), Instant::now());
        assert_eq!((0..MAX_NAMESPACES + 5).filter(|n| ration.take(&n.to_string(), now)).count(), MAX_NAMESPACES);
        assert!(ration.take("later", now + Duration::from_secs(1)));
        assert_eq!(ration.0.len(), 1);
    }
}
