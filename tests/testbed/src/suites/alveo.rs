//! Resetting and sharing Alveo cards.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    dra::fixtures::{claim, claiming, is_undisturbed, status_field},
    families::{U55C, U55C_SHELL, alias, nodes_in, start, wait_for_cards, xclbin},
};
use crate::{
    Testbed,
    cluster::{Level, NODE},
    daemons::Replicas,
    expect::{fails_with, mentions},
    manifest::{Container, MAIN, Pod},
    plugin::fpga,
    registry::Registry,
    runner::Suite,
    simulator::{Board, SimulatedBoard},
    testbed::Setup,
    tests,
    wait::{consistently, eventually, eventually_eq},
};

pub const SUITE: Suite = Suite {
    name: "alveo",
    setup: Setup { level: Level::Node, cards: true, gatefold: Some(Replicas { dra: true, ..Replicas::new(1, 1) }) },
    tests: tests![
        no_pod_starts_before_the_reset_that_follows_the_last_through_either_api,
        a_card_that_cannot_be_reset_stays_out_and_says_why,
        a_wedged_u30_is_reset_whole_on_request_or_unasked_and_never_under_a_holder,
        pods_of_one_namespace_with_one_xclbin_share_a_card,
        two_pods_share_a_claim_and_its_card_is_reset_only_after_both,
    ],
};

const FIRST: &str = "0000:81:00.1";
const SECOND: &str = "0000:82:00.1";
const RESETS: &str = "--alveo-reset-between-tenants";

fn wait_for_resets(card: &SimulatedBoard, count: u32) -> Result<()> {
    eventually_eq("the card's resets", count, || card.resets())
}

fn no_pod_starts_before_the_reset_that_follows_the_last_through_either_api(bed: &Testbed) -> Result<()> {
    let (kube, card) = (&bed.kube, bed.cards()?.plug_board(Board::alveo(FIRST, U55C_SHELL))?);
    bed.start_agent_with("af", &[RESETS])?;
    kube.apply(&alias("card", U55C))?;
    wait_for_resets(&card, 1)?;
    bed.wait_for_offer(U55C, 1)?;
    for (api, resets) in [("device-plugin", 1), ("dra", 3)] {
        bed.gatefold()?.set_api(NODE, api)?;
        let [first, next] = ["first", "next"].map(|name| format!("{name}-{api}"));
        start(bed, &Pod::requesting(&first, "gatefold.dev/card").through(api))?;
        kube.apply(&Pod::requesting(&next, "gatefold.dev/card").through(api))?;
        kube.wait_for_event(&next, "nodes are available")?;

        card.change(|board| board.stalls_resets = true)?;
        kube.delete(&format!("pod/{first}"))?;
        kube.wait_for_field(&format!("pod/{next}"), "/spec/nodeName", NODE)?;
        consistently(Duration::from_secs(4), "the next pod waits, and the card has no fault", || {
            assert_eq!(kube.get(&format!("pod/{next}"))?["status"]["phase"], "Pending");
            ensure!(kube.get(&format!("fpganode/{NODE}"))?["status"]["cards"][0]["healthy"] == true);
            Ok(())
        })?;
        card.change(|board| board.stalls_resets = false)?;
        kube.wait_until_running(&next)?;
        assert_eq!((card.resets()?, nodes_in(bed, &next, MAIN)?), (resets + 1, vec![format!("{FIRST} render")]));

        card.change(|board| board.stalls_resets = true)?;
        kube.delete(&format!("pod/{next}"))?;
        eventually("the card to be withdrawn", || fpga(kube, "cards")?.is(0, &["Healthy; Resetting"]))?;
        bed.wait_for_offer(U55C, 0)?;
        card.change(|board| board.stalls_resets = false)?;
        wait_for_resets(&card, resets + 2)?;
        bed.wait_for_inventory("/cards/0/devices/0/healthy", true)?;
    }
    Ok(())
}

fn a_card_that_cannot_be_reset_stays_out_and_says_why(bed: &Testbed) -> Result<()> {
    let card = Board::alveo(FIRST, U55C_SHELL).with(|board| board.driver_version = "2.99.1,a");
    let card = bed.cards()?.plug_board(card)?;
    bed.start_agent_with("af", &[RESETS])?;
    wait_for_cards(bed, &[(FIRST, "ResetFailed")])?;
    bed.wait_for_card_event(&format!("ResetFailed: {FIRST} is unhealthy: card {FIRST} is not reset, since xocl"))?;
    assert_eq!(bed.kube.allocatable(NODE, U55C)?, 0);

    let check = || bed.fpga(&["card", "recover", FIRST, "--force"]);
    card.change(|board| (board.driver_version, board.clients) = ("2.14.354,b", 1))?;
    fails_with(check(), &["exit status: 3", "is in use"])?;
    card.change(|board| (board.clients, board.forbids_resets) = (0, true))?;
    fails_with(check(), &["exit status: 3", "its management function forbids that"])?;
    assert_eq!(card.resets()?, 0);
    card.change(|board| board.forbids_resets = false)?;
    bed.wait_for_offer(U55C, 1)?;
    wait_for_resets(&card, 1)
}

fn a_wedged_u30_is_reset_whole_on_request_or_unasked_and_never_under_a_holder(bed: &Testbed) -> Result<()> {
    let wedged = bed.cards()?.plug_board(Board::u30(FIRST, "A").with(|board| board.wedged = true))?;
    let other_half = bed.cards()?.plug_board(Board::u30(SECOND, "A"))?;
    let agent = bed.start_agent_with("af", &["--alveo-u30-unit=Device"])?;
    bed.wait_for_offer("amd.com/ama_u30", 1)?;
    bed.kube.start(&Pod::requesting("user", "amd.com/ama_u30"))?;
    bed.wait_for_inventory("/cards/1/devices/0/holder/pod", "user")?;
    let from_the_cluster = || fpga(&bed.kube, &format!("card recover {FIRST} --node {NODE}"));
    from_the_cluster()?.is(3, &[&format!("together with {SECOND}, which is held by")])?;
    fails_with(bed.fpga(&["card", "recover", FIRST]), &["exit status: 3", SECOND, "is held by"])?;

    bed.kube.delete("pod/user")?;
    bed.wait_for_inventory("/cards/1/devices/0/allocated", false)?;
    from_the_cluster()?.is(0, &["recovered"])?;
    wedged.change(|board| board.wedged = true)?;
    mentions(&bed.fpga(&["card", "recover", FIRST])?, &["recovered"])?;
    assert_eq!([wedged.resets()?, other_half.resets()?], [2, 2]);

    wedged.change(|board| board.wedged = true)?;
    agent.restart_changed(&[], &["--auto-recover-tries=1"])?;
    wait_for_resets(&wedged, 3)?;
    wait_for_cards(bed, &[(FIRST, "Healthy"), (SECOND, "Healthy")])
}

fn pods_of_one_namespace_with_one_xclbin_share_a_card(bed: &Testbed) -> Result<()> {
    let (kube, card) = (&bed.kube, bed.cards()?.plug_board(Board::alveo(FIRST, U55C_SHELL))?);
    let agent = bed.start_agent_with("af", &[RESETS])?;
    bed.wait_for_offer(U55C, 1)?;
    let (team, neighbour, registry) = (&kube.namespace, bed.namespace("neighbour")?, Registry::open(bed)?);
    let shared = format!("cards.gatefold.dev/shared.{team}.vadd");
    fpga(kube, &format!("share {NODE} {FIRST} --with {team} --name vadd --max-pods 3"))?.is(0, &[&shared])?;
    for name in ["vadd", "vmul"] {
        registry.push(&format!("{name}:1"), &xclbin(name), &[&format!("--resource={shared}")])?;
        kube.apply(&registry.bitstream(name, &format!("{name}:1"), json!({"resource": shared})))?;
    }
    bed.wait_for_offer(&shared, 3)?;
    bed.wait_for_offer(U55C, 0)?;

    for pod in ["first", "second"] {
        start(bed, &Pod::requesting(pod, "gatefold.dev/vadd"))?;
        assert_eq!(nodes_in(bed, pod, MAIN)?, [format!("{FIRST} render")]);
    }
    eventually("both holders", || fpga(kube, "cards")?.is(0, &[" vadd:1 ", &format!(" {team}/first,{team}/second ")]))?;
    eventually("their use", || {
        let labels = [("holder_namespace", &**team), ("function", "vadd"), ("resource", &shared)];
        ensure!(agent.metric("gatefold_usage_device_seconds_total", &labels)? > 0.0);
        Ok(())
    })?;
    eventually("the other xclbin", || kube.apply(&Pod::requesting("rival", "gatefold.dev/vmul")))?;
    kube.wait_for_refused_start("rival", "starts once all such pods have ended")?;
    let init =
        Pod::new("init").init_container(Container::new("init").limit(&shared, 1)).container(Container::new(MAIN));
    mentions(&kube.refusal(&init)?, &["nor share a card"])?;

    neighbour.apply(&alias("borrowed", &shared))?;
    eventually("the neighbour's refusal", || {
        let refusal = neighbour.refusal(&Pod::requesting("intruder", "gatefold.dev/borrowed"))?;
        mentions(&refusal, &[&format!("only the pods of namespace {team} share")])
    })?;
    neighbour.apply(&Pod::requesting("patient", U55C))?;
    neighbour.wait_for_event("patient", "Insufficient")?;

    kube.delete("pod/first")?;
    kube.start(&Pod::requesting("third", "gatefold.dev/vadd"))?;
    assert_eq!(card.resets()?, 1);
    ["pod/second", "pod/third"].into_iter().try_for_each(|pod| kube.delete(pod))?;
    eventually("the other xclbin's turn", || {
        kube.nudge("rival")?;
        ensure!(kube.container_status("rival")?["state"]["running"].is_object());
        Ok(())
    })?;
    assert_eq!(card.resets()?, 2);

    kube.start(&Pod::requesting("partner", "gatefold.dev/vmul"))?;
    fpga(kube, &format!("drain {NODE} --force"))?.is(0, &["/rival evicted", "/partner evicted", "drained"])?;
    fpga(kube, &format!("unshare {NODE} {FIRST}"))?.is(0, &["unshared"])?;
    fpga(kube, &format!("uncordon {NODE} {FIRST}"))?.is(0, &[])?;
    neighbour.wait_until_running("patient")?;
    assert_eq!(card.resets()?, 3);
    Ok(())
}

fn two_pods_share_a_claim_and_its_card_is_reset_only_after_both(bed: &Testbed) -> Result<()> {
    let (kube, card) = (&bed.kube, bed.cards()?.plug_board(Board::alveo(FIRST, U55C_SHELL))?);
    bed.start_agent_with("af", &[RESETS])?;
    wait_for_resets(&card, 1)?;
    bed.gatefold()?.set_api(NODE, "dra")?;
    kube.apply(&alias("card", U55C))?;
    kube.apply(&claim("shared", &status_field(kube, "fpgaalias/card", "deviceClass")?))?;
    for pod in ["first", "second"] {
        kube.start(&claiming(bed, pod, "shared")?)?;
        assert_eq!(nodes_in(bed, pod, MAIN)?, [format!("{FIRST} render")]);
    }

    kube.delete("pod/first")?;
    bed.wait_for_inventory("/cards/0/devices/0/holder/pod", "second")?;
    consistently(Duration::from_secs(2), "the card is not reset under its other pod", || {
        ensure!(card.resets()? == 1);
        Ok(())
    })?;
    is_undisturbed(bed, "second")?;
    kube.delete("pod/second")?;
    wait_for_resets(&card, 2)
}
