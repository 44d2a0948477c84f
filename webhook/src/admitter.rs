//! Judges a pod by the table, and asks the controller before a refusal that a newer table might not make.

use std::sync::Arc;

use gatefold_model::{
    admission::{self, Refusal, Translation},
    pod::Spec,
    resource::Vocabulary,
    table::Table,
};
use gatefold_proto::Mirror;

use crate::confirm::Confirmer;

#[derive(Clone, Copy)]
pub enum Stage {
    Mutate,
    Validate,
}

pub struct Admitter {
    pub mirror: Arc<Mirror>,
    pub vocabulary: Vocabulary,
    pub confirmer: Confirmer,
}

impl Admitter {
    /// The error is the message for the pod's author. `None` if there is no table yet.
    pub async fn judge(&self, stage: Stage, namespace: &str, pod: &Spec<'_>) -> Option<Result<Translation, String>> {
        let decide = |table: &Table| -> Result<Translation, Refusal> {
            match stage {
                Stage::Mutate => admission::translate(pod, table.namespace(namespace), &self.vocabulary),
                Stage::Validate => admission::validate(pod, table.namespace(namespace), &self.vocabulary)
                    .map(|()| Translation::default()),
            }
        };
        let mut verdict = decide(self.mirror.read().as_ref()?);
        if verdict.as_ref().is_err_and(Refusal::depends_on_table) {
            let resources = admission::extended_resources(pod);
            // Boxed, so that the common case does not carry a gRPC call's state around.
            verdict = match Box::pin(self.confirmer.current_mappings(namespace, &resources)).await {
                Some(current) => decide(&current),
                None => decide(self.mirror.read().as_ref()?),
            };
        }
        match verdict {
            Ok(translation) => Some(Ok(translation)),
            Err(refusal) => Some(Err(refusal.explain(self.mirror.read().as_ref()?.namespace(namespace)))),
        }
    }
}
