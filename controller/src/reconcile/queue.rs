//! The leader's list of things to look at. A job is in it at most once, so it is no longer than the cluster is large.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use gatefold_service::backoff::Backoff;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::Job;

const USUAL_LENGTH: usize = 1024;

#[derive(Default)]
pub struct Queue {
    /// `None` while another replica leads.
    backlog: Mutex<Option<Backlog>>,
    wake: Notify,
}

#[derive(Default)]
struct Backlog {
    order: VecDeque<Job>,
    waiting: HashSet<Job>,
    /// With whether it was asked for again meanwhile. No two workers have one job.
    running: HashMap<Job, bool>,
    retries: BTreeMap<Instant, Vec<Job>>,
    failing: HashMap<Job, (Backoff, Instant)>,
}

impl Backlog {
    fn push(&mut self, job: Job) {
        if let Some(again) = self.running.get_mut(&job) {
            *again = true;
        } else if self.waiting.insert(job.clone()) {
            self.order.push_back(job);
        }
    }

    fn pop(&mut self, now: Instant) -> Option<Job> {
        while let Some(due) = self.retries.first_entry().filter(|entry| *entry.key() <= now) {
            due.remove().into_iter().for_each(|job| self.push(job));
        }
        let job = self.order.pop_front()?;
        self.waiting.remove(&job);
        if self.order.is_empty() {
            // A new leader looks at every object once, and need not keep room for that.
            self.order.shrink_to(USUAL_LENGTH);
            self.waiting.shrink_to(USUAL_LENGTH);
        }
        self.running.insert(job.clone(), false);
        Some(job)
    }

    fn finish(&mut self, job: Job, succeeded: bool, now: Instant) {
        if self.running.remove(&job) == Some(true) {
            self.push(job.clone());
        }
        if succeeded {
            self.failing.remove(&job);
            return;
        }
        let first = || (Backoff::new(Duration::from_millis(250), Duration::from_secs(15)), now);
        let (backoff, retry_at) = self.failing.entry(job.clone()).or_insert_with(first);
        if *retry_at <= now {
            *retry_at = now + backoff.delay();
            self.retries.entry(*retry_at).or_default().push(job);
        }
    }
}

/// While this lasts, the queue takes jobs.
pub struct Open<'a>(&'a Queue);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        *self.0.backlog.lock() = None;
    }
}

impl Queue {
    pub fn open(&self) -> Open<'_> {
        *self.backlog.lock() = Some(Backlog::default());
        Open(self)
    }

    pub fn extend(&self, jobs: impl IntoIterator<Item = Job>) {
        if let Some(backlog) = self.backlog.lock().as_mut() {
            jobs.into_iter().for_each(|job| backlog.push(job));
            self.wake.notify_waiters();
        }
    }

    pub fn len(&self) -> usize {
        self.backlog.lock().as_ref().map_or(0, |backlog| backlog.order.len())
    }

    /// `None` if nothing turned up within `patience`. A job must be handed back with [`Self::finish`].
    pub async fn next(&self, patience: Duration) -> Option<Job> {
        let woken = self.wake.notified();
        let mut deadline = Instant::now() + patience;
        if let Some(backlog) = self.backlog.lock().as_mut() {
            if let Some(job) = backlog.pop(Instant::now()) {
                return Some(job);
            }
            deadline = backlog.retries.keys().next().map_or(deadline, |retry| deadline.min(*retry));
        }
        let _ = timeout_at(deadline, woken).await;
        self.backlog.lock().as_mut()?.pop(Instant::now())
    }

    pub fn finish(&self, job: Job, succeeded: bool) {
        if let Some(backlog) = self.backlog.lock().as_mut() {
            backlog.finish(job, succeeded, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(name: &str) -> Job {
        Job::Node(name.to_owned())
    }

    #[test]
    fn a_job_asked_for_while_it_runs_follows_it_once() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        backlog.push(job("a"));
        assert_eq!(backlog.pop(now), Some(job("a")));
        backlog.push(job("a"));
        backlog.push(job("a"));
        assert_eq!(backlog.pop(now), None);
        backlog.finish(job("a"), true, now);
        assert_eq!((backlog.pop(now), backlog.pop(now)), (Some(job("a")), None));
    }

    #[test]
    fn a_failing_job_waits_without_holding_others_up() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        backlog.finish(job("bad"), false, now);
        backlog.push(job("good"));
        assert_eq!((backlog.pop(now), backlog.pop(now)), (Some(job("good")), None));
        assert_eq!(backlog.pop(now + Duration::from_secs(1)), Some(job("bad")));
    }
}
