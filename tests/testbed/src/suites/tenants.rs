//! What happens to a port between one pod and the next.

use anyhow::Result;

use crate::{
    Testbed,
    cluster::Level,
    daemons::Replicas,
    expect::fails_with,
    ids::{NLB0, NLB0_RESOURCE, NLB3, SLOTS},
    runner::Suite,
    simulator::{CardSpec, PortState, SimulatedCard},
    testbed::Setup,
    tests,
};

pub const SUITE: Suite = Suite {
    name: "tenants",
    setup: Setup { level: Level::Node, cards: true, gatefold: Some(Replicas::new(1, 1)) },
    tests: tests![
        by_default_a_port_is_reset_and_keeps_its_function,
        with_reload_the_same_function_is_loaded_again,
        with_driver_the_agent_opens_nothing,
        a_port_in_use_is_not_reset_for_a_newcomer_or_a_neighbour,
        a_port_that_cannot_be_reset_is_unhealthy_until_it_can,
        the_command_line_leaves_the_port_of_a_pod_alone,
    ],
};

/// Runs two pods in turn, and returns the port as each had it.
fn hand_over(bed: &Testbed, card: &SimulatedCard, mapping: &str) -> Result<(PortState, PortState)> {
    bed.run_pod("first", mapping)?;
    bed.submit("second", mapping)?;
    let before = card.port(0)?;
    bed.kube.delete("pod/first")?;
    bed.function_found("second")?;
    Ok((before, card.port(0)?))
}

fn by_default_a_port_is_reset_and_keeps_its_function(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    bed.start_agent("region")?;
    bed.map_orchestrated("nlb3", NLB3)?;
    let (before, after) = hand_over(bed, &card, "nlb3")?;
    assert!(after.resets > before.resets, "{before:?}, then {after:?}");
    assert_eq!((before.loads, after.loads), (1, 1));
    Ok(())
}

fn with_reload_the_same_function_is_loaded_again(bed: &Testbed) -> Result<()> {
    let card = bed.cards()?.plug(CardSpec::intel_fpga(SLOTS[0]))?;
    bed.start_agent_with("region", &["--between-tenants=reload"])?;
    bed.map_orchestrated("nlb3", NLB3)?;
    let (before, after) = hand_over(bed, &card, "nlb3")?;
    assert_eq!((before.loads, after.loads), (1, 2));
    Ok(())
}

fn with_driver_the_agent_opens_nothing(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    bed.start_agent_with("af", &["--between-tenants=driver"])?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    let (_, after) = hand_over(bed, &card, "nlb0")?;
    assert_eq!((after.opens, after.resets), (0, 0));
    Ok(())
}

fn a_port_in_use_is_not_reset_for_a_newcomer_or_a_neighbour(bed: &Testbed) -> Result<()> {
    let card = bed.cards()?.plug(CardSpec::dfl(SLOTS[0]).holding(&[NLB0, NLB3]))?;
    let _lingering = card.hold_port(0)?;
    bed.start_agent("af")?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    bed.map_preprogrammed("nlb3", NLB3)?;
    bed.submit("newcomer", "nlb0")?;
    bed.run_pod("neighbour", "nlb3")?;
    bed.kube.wait_for_refused_start("newcomer", "a process holds it open")?;
    assert_eq!(card.port(0)?.resets, 0);
    assert_ne!(card.port(1)?.resets, 0);
    Ok(())
}

fn a_port_that_cannot_be_reset_is_unhealthy_until_it_can(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    card.fail_resets(true)?;
    bed.start_agent("af")?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    bed.submit("user", "nlb0")?;
    bed.kube.wait_for_refused_start("user", "cannot reset port 0")?;
    bed.wait_for_device(&card, "reason", "ResetFailed")?;
    bed.wait_for_offer(NLB0_RESOURCE, 0)?;

    bed.kube.delete("pod/user")?;
    card.fail_resets(false)?;
    bed.wait_for_offer(NLB0_RESOURCE, 1)
}

fn the_command_line_leaves_the_port_of_a_pod_alone(bed: &Testbed) -> Result<()> {
    let [card] = bed.plug()?;
    bed.start_agent("region")?;
    bed.map_orchestrated("nlb0", NLB0)?;
    bed.map_orchestrated("nlb3", NLB3)?;
    bed.run_pod("user", "nlb3")?;
    bed.wait_for_inventory("/cards/0/devices/0/holder/pod", "user")?;

    let (address, before) = (&*card.address, card.port(0)?);
    let holder = format!("held by {}/user", bed.kube.namespace);
    for command in [
        &["program", address, "--afu", NLB0][..],
        &["release", address],
        &["recover", address],
        &["info", address, "--open"],
    ] {
        fails_with(bed.fpga(&[&["card"], command].concat()), &[&holder, "--force"])?;
    }
    assert_eq!(card.port(0)?, before);
    Ok(())
}
