//! Catalogs, cordons, validation and the older API.

mod catalogs;
mod cordons;
mod legacy;
mod validation;

use self::{catalogs::*, cordons::*, legacy::*, validation::*};
use crate::{cluster::Level, daemons::Replicas, runner::Suite, testbed::Setup, tests};

pub const SUITE: Suite = Suite {
    name: "sharing",
    setup: Setup {
        level: Level::Node,
        cards: true,
        gatefold: Some(Replicas {
            webhook_flags: &["--legacy-names"],
            chart_values: &["legacyApi.enabled=true"],
            ..Replicas::new(1, 1)
        }),
    },
    tests: tests![
        the_example_onboards_a_team_whose_pod_is_programmed_from_the_catalog,
        an_own_mapping_wins_and_catalogs_that_differ_are_ambiguous,
        a_catalog_its_binding_and_a_pod_can_be_applied_together,
        cordons_need_their_verb_and_the_server_owns_their_time,
        shares_need_their_own_verb,
        a_cordon_spares_its_holder_and_outlasts_the_controller,
        every_problem_of_an_object_is_named_when_it_is_applied,
        a_v1_manifest_applies_in_one_go_and_runs_in_both_modes,
        round_trips_lose_nothing_and_v2_outlives_the_webhook,
    ],
};
