//! One pass over one application: apply, prune, report.

use std::collections::BTreeSet;

use gatefold_crds::{
    FpgaApplication, FpgaPool,
    application::{FpgaApplicationStatus, ObjectState, ObjectStatus, Rendered},
    condition::Readiness,
};
use gatefold_service::probes::Heartbeat;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, Patch},
    runtime::controller::Action,
};
use serde::Deserialize;
use serde_json::json;

use super::{
    RETRY_FAILURES_AFTER,
    objects::{self, Objects},
    policy,
    status::{self, Outcome},
};
use crate::reconcile::{patch_params, unless_overtaken};

pub struct Pass<'a> {
    pub client: &'a Client,
    pub policy: Option<&'a str>,
    pub heartbeat: &'a Heartbeat,
    pub namespace: &'a str,
    pub name: &'a str,
}

impl Pass<'_> {
    pub async fn run(&self) -> kube::Result<Action> {
        let resource = ApiResource::erase::<FpgaApplication>(&());
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), self.namespace, &resource);
        // The garbage collector takes, or orphans, the objects of an application that is being deleted.
        let stored = api.get_opt(self.name).await?.filter(|stored| stored.metadata.deletion_timestamp.is_none());
        let Some(stored) = stored else { return Ok(Action::await_change()) };
        let old = FpgaApplicationStatus::deserialize(&stored.data["status"]).unwrap_or_default();
        let generation = stored.metadata.generation;

        let (objects, readiness) = match self.admit(&stored).await? {
            Ok(application) => {
                let objects = self.converge(&application, status::of_generation(&old, generation)).await?;
                let readiness = status::readiness(&objects);
                (objects, readiness)
            }
            Err(refusal) => (Vec::new(), refusal),
        };
        let is_watched = [status::AVAILABLE, status::PROGRESSING].contains(&readiness.reason);
        let conditions = readiness.conditions(generation, &old.conditions, Timestamp::now());
        if (&objects, &conditions) != (&old.objects, &old.conditions) {
            // Conditional, so that the status never describes another spec than the one it names.
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": stored.resource_version()},
                "status": {"objects": objects, "conditions": conditions},
            }));
            unless_overtaken(api.patch_status(self.name, &patch_params(), &patch).await)?;
        }
        Ok(if is_watched { Action::await_change() } else { Action::requeue(RETRY_FAILURES_AFTER) })
    }

    /// The application, or why none of its objects may be touched.
    async fn admit(&self, stored: &DynamicObject) -> kube::Result<Result<FpgaApplication, Readiness>> {
        if let Some(name) = self.policy
            && let Some(refusal) = policy::refusal(self.client, name, &stored.metadata).await?
        {
            return Ok(Err(refusal));
        }
        Ok(match serde_path_to_error::deserialize(&stored.data["spec"]) {
            Ok(spec) => Ok(FpgaApplication { metadata: stored.metadata.clone(), spec, status: None }),
            Err(error) => Err(Readiness::no("Invalid", status::bounded(format!("spec.{error}")))),
        })
    }

    /// `reported` is what the status says of this same spec.
    async fn converge(
        &self,
        application: &FpgaApplication,
        reported: &[ObjectStatus],
    ) -> kube::Result<Vec<ObjectStatus>> {
        let pools = Api::<FpgaPool>::all(self.client.clone()).list_metadata(&ListParams::default()).await?;
        let pools: BTreeSet<_> = pools.iter().map(ResourceExt::name_any).collect();
        let cluster = Objects { client: self.client, application };
        let mut owned = cluster.owned().await?;

        let mut statuses = Vec::new();
        for Rendered { kind, name, pool, object } in application.render() {
            self.heartbeat.beat();
            let live = owned.remove(&(kind, name.clone()));
            let outcome = match (object, pool.as_ref().filter(|pool| !pools.contains(*pool))) {
                (Err(problem), _) => Outcome::Failed(problem.to_string()),
                (_, Some(pool)) => Outcome::Failed(format!("there is no FpgaPool named {pool}")),
                (Ok(object), None) => objects::or_refusal(cluster.apply(kind, &name, object, live).await)?,
            };
            statuses.extend(outcome.into_status(kind, name, pool, reported));
        }

        // What failed may have been meant to take the place of what would be pruned.
        let may_prune = statuses.iter().all(|status| status.state != ObjectState::Failed);
        let room = statuses.len() + status::MAX_LEFTOVERS;
        for ((kind, name), live) in owned.into_iter().filter(|(_, live)| live.metadata.deletion_timestamp.is_none()) {
            self.heartbeat.beat();
            let outcome =
                if may_prune { objects::or_refusal(cluster.delete(kind, &live).await)? } else { Outcome::Retained };
            if statuses.len() < room {
                statuses.extend(outcome.into_status(kind, name, None, reported));
            }
        }
        statuses.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        Ok(statuses)
    }
}
