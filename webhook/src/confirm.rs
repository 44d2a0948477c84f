//! Asks the controller for mappings as the API server has them now. Each answer costs the API server a few reads, so
//! the questions are rate-limited, and one namespace cannot use up another's share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gatefold_model::table::Table;
use gatefold_proto::v1::{ConfirmRequest, mappings_client::MappingsClient};
use gatefold_service::{
    client::{Controller, describe},
    metrics::{Counters, Metrics},
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};
use tracing::debug;

const DEADLINE: Duration = Duration::from_secs(2);
/// Large, since some answers take over a second, and a few namespaces that wait for such must not keep others out. The
/// controller limits the reads of the API server itself.
const MAX_CONCURRENT: usize = 128;
const MAX_CONCURRENT_PER_NAMESPACE: usize = 2;
/// For each namespace: 10 a second, after a burst of 50.
const INTERVAL: Duration = Duration::from_millis(100);
const BURST: u32 = 50;
const MAX_NAMESPACES: usize = 4096;

pub struct Confirmer {
    controller: Controller,
    limiter: Mutex<RateLimiter>,
    slots: Semaphore,
    outcomes: Counters<1>,
}

impl Confirmer {
    pub fn new(controller: Controller, metrics: &Metrics) -> Self {
        let outcomes =
            metrics.add("webhook_confirmations", "Refusals that were to be checked with the controller, by outcome");
        Self { controller, limiter: Mutex::default(), slots: Semaphore::new(MAX_CONCURRENT), outcomes }
    }

    /// A table that is complete as far as the question goes. `None` if the webhook's own must decide.
    pub async fn current_mappings(&self, question: ConfirmRequest) -> Option<Table> {
        let namespace = &*question.namespace.clone();
        let count = |outcome| self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        let Some(own_slots) = self.limiter.lock().take(namespace, Instant::now()) else {
            count("limited");
            return None;
        };
        let call = async {
            let mut client = MappingsClient::new(self.controller.channel()?);
            let _slots = (own_slots.acquire().await?, self.slots.acquire().await?);
            anyhow::Ok(client.confirm(question).await?.into_inner())
        };
        match tokio::time::timeout(DEADLINE, call).await.map_err(Into::into).flatten() {
            Ok(response) => {
                count("answered");
                Some(response.table?.into_changes().into_iter().collect())
            }
            Err(error) => {
                count("failed");
                debug!(namespace, error = describe(&error), "cannot confirm a refusal");
                None
            }
        }
    }

    /// For a question whose answer let its object in. The rate is a limit on asking in vain, and must not refuse a team
    /// that applies many mappings with their pods.
    pub fn refund(&self, namespace: &str) {
        self.limiter.lock().give_back(namespace);
    }
}

/// For each namespace that asked lately: when its whole burst is available again, and its slots.
#[derive(Default)]
struct RateLimiter(HashMap<String, (Instant, Arc<Semaphore>)>);

impl RateLimiter {
    fn take(&mut self, namespace: &str, now: Instant) -> Option<Arc<Semaphore>> {
        if self.0.len() >= MAX_NAMESPACES {
            self.0.retain(|_, (refilled, _)| *refilled > now);
        }
        if self.0.len() >= MAX_NAMESPACES {
            return None;
        }
        let unused = || (now, Arc::new(Semaphore::new(MAX_CONCURRENT_PER_NAMESPACE)));
        let (refilled, slots) = self.0.entry(namespace.to_owned()).or_insert_with(unused);
        let later = now.max(*refilled) + INTERVAL;
        if later > now + INTERVAL * BURST {
            return None;
        }
        *refilled = later;
        Some(slots.clone())
    }

    fn give_back(&mut self, namespace: &str) {
        if let Some((refilled, _)) = self.0.get_mut(namespace) {
            *refilled = refilled.checked_sub(INTERVAL).unwrap_or(*refilled);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_uses_up_only_its_own_namespaces_share() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        assert_eq!((0..1000).filter_map(|_| limiter.take("flood", now)).count(), 50);
        assert!(limiter.take("quiet", now).is_some());
        assert_eq!((0..1000).filter_map(|_| limiter.take("flood", now + Duration::from_secs(1))).count(), 10);
    }

    #[test]
    fn a_question_that_is_given_back_costs_nothing_and_earns_nothing() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        for _ in 0..1000 {
            assert!(limiter.take("team", now).is_some());
            limiter.give_back("team");
        }
        limiter.give_back("team");
        assert_eq!((0..1000).filter_map(|_| limiter.take("team", now)).count(), 50);
    }

    #[test]
    fn the_memory_of_namespaces_is_bounded_and_fades() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        assert_eq!((0..MAX_NAMESPACES + 5).filter_map(|n| limiter.take(&n.to_string(), now)).count(), MAX_NAMESPACES);
        assert!(limiter.take("later", now + Duration::from_secs(1)).is_some());
        assert_eq!(limiter.0.len(), 1);
    }
}
