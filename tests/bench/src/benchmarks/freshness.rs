//! A mapping, and its pod as soon as the API server has answered.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use gatefold_testbed::{
    ids::{ARRIA10, NLB3},
    manifest::function,
    sandbox::Sandbox,
};

use super::{control_plane, start, webhook};
use crate::{
    api::{self, Api},
    measure::report,
    review::{check_translation, pod, review},
};

const MAPPINGS: usize = 1000;
const REPLICAS: usize = 3;

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, control_plane(2, REPLICAS))?;
    let mut api = Api::connect(&bed.cluster).await?;
    let mut replicas = try_join_all((0..REPLICAS).map(async |index| webhook(&bed, index)?.connect().await)).await?;
    let (pods, mut refusals) = (api::pods("team"), Vec::new());
    let mut refused_reviews = 0;
    for name in (0..MAPPINGS).map(|n| format!("fresh-{n}")) {
        let (pod, review) = (pod(Some(&name), 1), review("team", &name, 1));
        api.create(&api::functions("team"), &function(&name, ARRIA10, NLB3, "region")).await?;
        // The API server stays with one replica, so each is also asked directly, which is sooner than a pod can.
        let direct = try_join_all(replicas.iter_mut().map(|replica| replica.post(review.clone())));
        let (created, answers) = tokio::join!(api.create(&pods, &pod), direct);
        refused_reviews += answers?.iter().filter(|answer| check_translation(answer).is_err()).count();
        refusals.extend(created.err());
    }
    report("pods refused", format!("{} of {MAPPINGS}", refusals.len()));
    refusals.iter().take(1).for_each(|refusal| report("the first", format!("{refusal:#}")));
    report("direct reviews refused", format!("{refused_reviews} of {}", MAPPINGS * REPLICAS));
    for outcome in ["answered", "limited", "failed"] {
        let counts = (bed.gatefold()?.webhooks.replicas.iter())
            .filter_map(|replica| replica.metric("gatefold_webhook_confirmations_total", &[("outcome", outcome)]).ok());
        report(format!("questions to a controller, {outcome}"), counts.map(|count| count as u64).sum::<u64>());
    }
    ensure!(refusals.is_empty() && refused_reviews == 0, "a pod was refused although its mapping existed");
    Ok(())
}
