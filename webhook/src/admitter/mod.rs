//! Judges a pod or a claim by the table, and asks the controller before a refusal that a newer table might not make.

use std::sync::Arc;

use gatefold_model::{
    admission::{self, Refusal, Route, Translation},
    api::{API_ANNOTATION, Api, UnknownApi},
    dra, excerpt,
    obstacle::Obstacle,
    requested,
    resource::Vocabulary,
    table::Table,
};
use gatefold_proto::{Mirror, v1::ConfirmRequest};
use gatefold_review::{
    Outcome, Reply,
    claims::ClaimReview,
    pods::{NewPod, PodReview, Stage, Subject},
};
use http::StatusCode;
use tracing::debug;

use crate::{body::Received, confirm::Confirmer, rejection::Rejection};

#[cfg(test)]
mod tests;

pub struct Admitter {
    pub mirror: Arc<Mirror>,
    pub vocabulary: Vocabulary,
    pub is_placement_on: bool,
    /// For pods that name no API. `None` with DRA off.
    pub default_api: Option<Api>,
    pub confirmer: Confirmer,
}

/// What the controller has said about an object's mappings.
enum Confirmation {
    NotAsked,
    Answered(Table),
    Unavailable,
}

enum Step {
    Reply(Reply),
    /// The object is refused, unless the controller knows of newer mappings for what it names.
    Confirm(ConfirmRequest),
}

enum Verdict {
    Allow(Api, Translation),
    /// With the message for the pod's author.
    Refuse(Obstacle, String),
    Confirm,
}

impl Confirmation {
    /// The table to judge by.
    fn or<'a>(&'a self, own: &'a Table) -> &'a Table {
        match self {
            Self::Answered(current) => current,
            Self::NotAsked | Self::Unavailable => own,
        }
    }
}

impl Admitter {
    pub async fn answer_for_pod(&self, stage: Stage, review: &Received<'_>) -> Result<Reply, Rejection> {
        self.answer(review, |body, confirmation| self.step_for_pod(stage, body, confirmation)).await
    }

    pub async fn answer_for_claim(&self, review: &Received<'_>) -> Result<Reply, Rejection> {
        self.answer(review, |body, confirmation| self.step_for_claim(body, confirmation)).await
    }

    async fn answer(
        &self,
        review: &Received<'_>,
        step: impl Fn(&[u8], &Confirmation) -> Result<Step, Rejection> + Sync,
    ) -> Result<Reply, Rejection> {
        let mut confirmation = Confirmation::NotAsked;
        let mut asked_about = String::new();
        loop {
            // The review is decoded again after a confirmation, so that only its bytes are held during the wait.
            match review.process(|body| step(body, &confirmation)).await? {
                Step::Reply(reply) => {
                    if matches!(confirmation, Confirmation::Answered(_)) && reply.outcome != Outcome::Refused {
                        self.confirmer.refund(&asked_about);
                    }
                    return Ok(reply);
                }
                Step::Confirm(question) => {
                    asked_about.clone_from(&question.namespace);
                    // Boxed, so that the common case does not carry a gRPC call's state around.
                    let current = Box::pin(self.confirmer.current_mappings(question)).await;
                    confirmation = current.map_or(Confirmation::Unavailable, Confirmation::Answered);
                }
            }
        }
    }

    fn step_for_pod(&self, stage: Stage, body: &[u8], confirmation: &Confirmation) -> Result<Step, Rejection> {
        let PodReview { uid, subject } = PodReview::parse(body)?;
        let refuse = |obstacle: Obstacle, message: &str| {
            debug!("refused a pod: {message}");
            Reply::refuse(&uid, &format!("{obstacle}: {message}"))
        };
        let reply = match subject {
            Subject::Other => Reply::allow(&uid, &Translation::default()),
            Subject::TooLarge(message) => refuse(Obstacle::InvalidPod, &message),
            Subject::NewPod(pod) => match self.judge(stage, &pod, confirmation)? {
                Verdict::Allow(_, translation) if translation.patch.is_empty() => Reply::allow(&uid, &translation),
                Verdict::Allow(api, translation) => {
                    let has_annotations = pod.metadata.has_annotations() || api == Api::Dra;
                    let record = requested::record(&pod.spec, has_annotations, &self.vocabulary);
                    Reply::allow_and_annotate(&uid, &translation, &record)
                }
                Verdict::Refuse(obstacle, message) => refuse(obstacle, &message),
                Verdict::Confirm => {
                    return Ok(Step::Confirm(ConfirmRequest {
                        namespace: pod.namespace.to_string(),
                        resources: admission::extended_resources(&pod.spec).into_iter().map(str::to_owned).collect(),
                        device_classes: Vec::new(),
                    }));
                }
            },
        };
        Ok(Step::Reply(reply?))
    }

    /// The only step that holds the table's lock, which decoding and replying would hold far longer.
    fn judge(&self, stage: Stage, pod: &NewPod, confirmation: &Confirmation) -> Result<Verdict, Rejection> {
        let mirror = self.mirror.read();
        let own_table = mirror.as_ref().ok_or_else(no_table)?;
        let table = confirmation.or(own_table);
        let route = match self.route(stage, pod, table) {
            Ok(route) => route,
            Err(error) => {
                let message = format!("the annotation {API_ANNOTATION} is wrong: {error}");
                return Ok(Verdict::Refuse(Obstacle::InvalidPod, message));
            }
        };
        Ok(match (self.translate(stage, route.api, pod, table), confirmation) {
            (Ok(Translation { patch, warning }), _) => {
                let warning = route.warning.into_iter().chain(warning).reduce(|first, second| first + "; " + &second);
                Verdict::Allow(route.api, Translation { patch, warning })
            }
            (Err(refusal), Confirmation::NotAsked) if refusal.depends_on_table() => Verdict::Confirm,
            // Suggestions come from the webhook's own table, since the controller sends only what bears on the pod.
            (Err(refusal), _) => {
                Verdict::Refuse(refusal.obstacle(), refusal.explain(own_table.namespace(&pod.namespace)))
            }
        })
    }

    fn route(&self, stage: Stage, pod: &NewPod, table: &Table) -> Result<Route, UnknownApi> {
        match stage {
            Stage::Mutate => {
                let namespace = table.namespace(&pod.namespace);
                admission::route(&pod.metadata, &pod.spec, self.default_api, namespace, &self.vocabulary)
            }
            // Whatever limits a pod still has are for the device plugin.
            Stage::Validate => Ok(Route { api: Api::DevicePlugin, warning: None }),
        }
    }

    fn translate(&self, stage: Stage, api: Api, pod: &NewPod, table: &Table) -> Result<Translation, Refusal> {
        let Self { vocabulary, is_placement_on, .. } = self;
        match api {
            Api::Dra => {
                let namespace = table.namespace(&pod.namespace);
                admission::translate_to_claims(&pod.metadata, &pod.spec, namespace, vocabulary, *is_placement_on)
            }
            Api::DevicePlugin if *is_placement_on => pod.judge_and_place(stage, table, vocabulary),
            Api::DevicePlugin => pod.judge(stage, table, vocabulary),
        }
    }

    fn step_for_claim(&self, body: &[u8], confirmation: &Confirmation) -> Result<Step, Rejection> {
        let ClaimReview { uid, namespace, spec } = ClaimReview::parse(body)?;
        let spec = spec.unwrap_or_default();
        let verdict = {
            let mirror = self.mirror.read();
            dra::check_claim(&spec, confirmation.or(mirror.as_ref().ok_or_else(no_table)?).namespace(&namespace))
        };
        Ok(match (verdict, confirmation) {
            (Ok(()), _) => Step::Reply(Reply::allow(&uid, &Translation::default())?),
            (Err(denial), Confirmation::NotAsked) if denial.depends_on_table() => Step::Confirm(ConfirmRequest {
                namespace: namespace.to_string(),
                resources: Vec::new(),
                device_classes: spec.classes().map(str::to_owned).collect(),
            }),
            (Err(denial), _) => {
                let message = format!("namespace {:?} cannot have this claim: {denial}", excerpt(&namespace));
                debug!("refused a claim: {message}");
                Step::Reply(Reply::refuse(&uid, &format!("{}: {message}", denial.obstacle()))?)
            }
        })
    }
}

fn no_table() -> Rejection {
    Rejection(StatusCode::SERVICE_UNAVAILABLE, "no mapping table has been received yet".to_owned())
}
