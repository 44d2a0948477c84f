//! Catalogs, cordons, validation and the older API, under the chart's own policies.

mod catalogs;
mod cordons;
mod legacy;
mod validation;

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};

use self::{catalogs::*, cordons::*, legacy::*, validation::*};
use crate::{
    chart::templates,
    cluster::Level,
    daemons::{Replicas, SYSTEM_NAMESPACE, webhook_configurations},
    runner::Suite,
    testbed::{Setup, Testbed},
    tests,
};

pub const SUITE: Suite = Suite {
    name: "sharing",
    setup: Setup {
        level: Level::Node,
        cards: true,
        gatefold: Some(Replicas { webhook_flags: &["--legacy-names"], ..Replicas::new(1, 1) }),
    },
    tests: tests![
        the_example_onboards_a_team_whose_pod_is_programmed_from_the_catalog,
        an_own_mapping_wins_and_catalogs_that_differ_are_ambiguous,
        a_catalog_its_binding_and_a_pod_can_be_applied_together,
        cordons_need_their_verb_and_the_server_owns_their_time,
        a_cordon_spares_its_holder_and_the_free_card_and_outlasts_the_controller,
        every_problem_of_an_object_is_named_when_it_is_applied,
        a_v1_manifest_applies_in_one_go_and_runs_in_both_modes,
        round_trips_lose_nothing_and_v2_outlives_the_webhook,
    ],
};

/// What the chart renders from one template.
fn from_chart(bed: &Testbed, template: &str, values: &[&str]) -> Result<Vec<Value>> {
    let (system, yaml) = (bed.kube.in_namespace(SYSTEM_NAMESPACE), templates::render(bed, &[template], values)?);
    let json = system.run_with_input(&["create", "--dry-run=client", "--output=json", "--filename=-"], &yaml)?;
    Ok(serde_json::Deserializer::from_str(&json).into_iter().collect::<Result<_, _>>()?)
}

/// Replaces the chart's Service in a client configuration with a replica's address.
fn aim(bed: &Testbed, config: &mut Value, address: SocketAddr) -> Result<()> {
    let [ours, _] = webhook_configurations(address, &bed.cluster.pki.ca)?;
    let url = format!("https://{address}{}", config["service"]["path"].as_str().unwrap_or_default());
    *config = json!({"url": url, "caBundle": ours["webhooks"][0]["clientConfig"]["caBundle"]});
    Ok(())
}

/// They stay for the rest of the suite, and take a moment to come into force.
fn install_policies(bed: &Testbed) -> Result<()> {
    let mut mutating = from_chart(bed, "admission.yaml", &[])?.remove(0);
    let mut stamp = mutating["webhooks"][1].take();
    aim(bed, &mut stamp["clientConfig"], bed.gatefold()?.webhooks.proxy.address)?;
    (mutating["metadata"], mutating["webhooks"]) = (json!({"name": "gatefold-cordons"}), json!([stamp]));
    from_chart(bed, "policies.yaml", &[])?.iter().chain([&mutating]).try_for_each(|object| bed.kube.apply(object))
}
