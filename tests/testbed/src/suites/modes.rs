//! The three modes, and changing between them while cards are held.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    Testbed,
    cluster::{Level, NODE},
    daemons::{MODE_ANNOTATION, Replicas},
    ids::{ARRIA10, NLB0, NLB0_RESOURCE, NLB3, NLB3_RESOURCE, REGION_RESOURCE, SLOTS},
    manifest::{Container, MAIN, Pod, region},
    runner::Suite,
    simulator::CardSpec,
    testbed::Setup,
    tests,
    wait::{consistently, eventually},
};

pub const SUITE: Suite = Suite {
    name: "modes",
    setup: Setup { level: Level::Node, cards: true, gatefold: Some(Replicas::new(1, 1)) },
    tests: tests![
        the_annotation_overrides_the_flag_until_it_is_removed,
        a_held_card_changes_its_mode_only_once_it_is_free,
        a_card_held_by_a_plain_init_container_is_not_offered_anew,
        a_developer_gets_the_whole_card_and_what_they_leave_is_not_offered,
    ],
};

fn wait_for_label(bed: &Testbed, mode: &str) -> Result<()> {
    bed.kube.wait_for_field(&format!("node/{NODE}"), "/metadata/labels/gatefold.dev~1mode", mode)
}

fn the_annotation_overrides_the_flag_until_it_is_removed(bed: &Testbed) -> Result<()> {
    bed.plug::<1>()?;
    bed.start_agent("af")?;
    bed.wait_for_offer(NLB0_RESOURCE, 1)?;
    bed.gatefold()?.set_mode(NODE, "region")?;
    bed.wait_for_offer(REGION_RESOURCE, 1)?;
    assert_eq!(bed.kube.allocatable(NODE, NLB0_RESOURCE)?, 0);
    wait_for_label(bed, "region")?;

    bed.kube.run(&["annotate", "node", NODE, &format!("{MODE_ANNOTATION}-")])?;
    bed.wait_for_offer(NLB0_RESOURCE, 1)?;
    assert_eq!(bed.kube.allocatable(NODE, REGION_RESOURCE)?, 0);
    wait_for_label(bed, "af")
}

fn a_held_card_changes_its_mode_only_once_it_is_free(bed: &Testbed) -> Result<()> {
    let [held] = bed.plug()?;
    bed.start_agent("af")?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    bed.map_orchestrated("nlb3", NLB3)?;
    bed.run_pod("holder", "nlb0")?;
    let undisturbed = held.port(0)?;

    let free = bed.cards()?.plug(CardSpec::dfl(SLOTS[1]))?;
    bed.gatefold()?.set_mode(NODE, "region")?;
    bed.run_pod("second", "nlb3")?;
    assert_eq!(bed.devices_in("second", MAIN)?, [free.device_id(0)]);
    bed.submit("third", "nlb3")?;
    bed.wait_until_unschedulable("third", REGION_RESOURCE)?;
    bed.wait_for_device(&held, "resource", NLB0_RESOURCE)?;
    assert_eq!(held.port(0)?, undisturbed);

    bed.kube.delete("pod/holder")?;
    assert_eq!(bed.function_found("third")?, NLB3);
    assert_eq!(bed.devices_in("third", MAIN)?, [held.device_id(0)]);
    Ok(())
}

/// Kubelet does not list this holder, so the card looks free.
fn a_card_held_by_a_plain_init_container_is_not_offered_anew(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    bed.start_agent("af")?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    let pod = Pod::new("holder").container(Container::new(MAIN));
    bed.kube.apply(&pod.init_container(Container::new("init").limit("nlb0", 1)))?;
    assert_eq!(eventually("the init container to run", || bed.devices_in("holder", "init"))?, [card.device_id(0)]);

    bed.gatefold()?.set_mode(NODE, "region")?;
    bed.wait_for_inventory("/mode", "region")?;
    // Longer than the agent takes to release a device that is free.
    consistently(Duration::from_secs(7), "the card is kept back", || {
        ensure!(bed.kube.allocatable(NODE, REGION_RESOURCE)? == 0, "it is offered as a region");
        Ok(())
    })?;
    bed.kube.delete("pod/holder")?;
    bed.wait_for_offer(REGION_RESOURCE, 1)
}

fn a_developer_gets_the_whole_card_and_what_they_leave_is_not_offered(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    bed.start_agent("regiondevel")?;
    bed.kube.apply(&region("arria10", ARRIA10))?;
    bed.map_orchestrated("nlb3", NLB3)?;
    wait_for_label(bed, "regiondevel")?;
    // Both modes advertise one name, so only its affinity keeps this pod away.
    bed.submit("user", "nlb3")?;
    bed.kube.wait_for_event("user", "didn't match Pod's node affinity")?;
    bed.run_pod("developer", "arria10")?;
    assert_eq!(bed.devices_in("developer", MAIN)?, [card.address.clone(), card.device_id(0)]);

    // The developer loads an image that claims to be nlb3.
    card.set_function(0, NLB3)?;
    bed.kube.run(&["delete", "pods", "--all"])?;
    bed.cards()?.plug(CardSpec::dfl(SLOTS[1]))?;
    bed.gatefold()?.set_mode(NODE, "af")?;
    bed.wait_for_offer(NLB0_RESOURCE, 1)?;
    bed.wait_for_inventory("/cards/0/devices", json!([]))?;
    bed.wait_for_inventory("/cards/0/ports/0/tenantImage", true)?;
    consistently(Duration::from_secs(3), "the image is not offered", || {
        ensure!(bed.kube.allocatable(NODE, NLB3_RESOURCE)? == 0, "it is offered as nlb3");
        Ok(())
    })?;

    bed.fpga(&["card", "program", &card.address, "--afu", NLB3])?;
    bed.wait_for_offer(NLB3_RESOURCE, 1)
}
