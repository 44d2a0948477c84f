//! Which of a node's ports a pod gets, and what the node tells the scheduler of them.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Testbed,
    cluster::{Level, NODE},
    daemons::{Replicas, SYSTEM_NAMESPACE},
    ids::{ARRIA10, NLB0, NLB3, REGION_RESOURCE},
    manifest::Pod,
    net::free_address,
    plugin::fpga,
    runner::Suite,
    simulator::SimulatedCard,
    testbed::Setup,
    tests,
    wait::{eventually, eventually_eq},
};

pub const SUITE: Suite = Suite {
    name: "placement",
    setup: Setup { level: Level::Node, cards: true, gatefold: Some(Replicas::new(1, 1)) },
    tests: tests![
        two_cards_take_two_loads_and_a_wrong_or_missing_hint_costs_only_loads,
        a_pod_of_higher_priority_takes_a_held_port_and_gets_its_own_function,
        labels_follow_the_cards_the_agent_and_the_switch,
    ],
};

/// What the agent logs when it gives up on a hint.
pub const NO_HINT: &str = "the controller is slow to say what the next pod wants";

fn loads(cards: &[SimulatedCard]) -> Result<u64> {
    cards.iter().map(|card| Ok(u64::from(card.port(0)?.loads))).sum()
}

fn map_functions(bed: &Testbed) -> Result<()> {
    bed.map_orchestrated(NLB0, NLB0)?;
    bed.map_orchestrated(NLB3, NLB3)
}

/// Each mapping is named after its AFU ID.
fn run_to_the_end(bed: &Testbed, function: &str) -> Result<()> {
    assert_eq!(bed.run_pod("user", function)?, function);
    bed.kube.delete("pod/user")
}

/// Waits for the functions that the node's labels show, in order, and for whether they show a blank port.
fn wait_for_labels(bed: &Testbed, functions: &[&str], has_blank: bool) -> Result<()> {
    let loaded = Value::from_iter(functions.iter().map(|function| (*function, ARRIA10)));
    eventually_eq("the node's labels", json!([loaded, has_blank]), || {
        let labels = bed.kube.get(&format!("node/{NODE}"))?["metadata"]["labels"].clone();
        let all = labels.as_object().context("the node has no labels")?.iter();
        let loaded = all.filter_map(|(key, value)| Some((key.strip_prefix("loaded.gatefold.dev/")?, value.clone())));
        Ok(json!([Value::from_iter(loaded), labels[format!("free.gatefold.dev/{ARRIA10}")] == "blank"]))
    })
}

/// Waits until a command says that so many free ports hold nlb0 and nlb3.
fn wait_for_counts(bed: &Testbed, command: &str, counts: Value) -> Result<()> {
    eventually_eq("the free ports with each function", counts, || {
        let reply = fpga(&bed.kube, command)?.json()?;
        let listed = reply["functions"].as_array().context("there is no list")?;
        Ok(Value::from_iter(listed.iter().map(|function| function["loadedDevices"].clone())))
    })
}

fn two_cards_take_two_loads_and_a_wrong_or_missing_hint_costs_only_loads(bed: &Testbed) -> Result<()> {
    let cards = bed.plug::<2>()?;
    let agent = bed.start_agent("region")?;
    map_functions(bed)?;
    bed.wait_for_offer(REGION_RESOURCE, 2)?;
    [NLB3, NLB0, NLB3].iter().try_for_each(|function| run_to_the_end(bed, function))?;
    assert_eq!(loads(&cards)?, 2);
    wait_for_labels(bed, &[NLB0, NLB3], false)?;
    wait_for_counts(bed, "functions -ojson", json!([1, 1]))?;

    // Only a hint keeps this pod from the least recently used port. An overloaded machine may withhold it.
    let has_lacked_a_hint = || anyhow::Ok(agent.log()?.contains(NO_HINT));
    run_to_the_end(bed, NLB3)?;
    assert!(loads(&cards)? == 2 || has_lacked_a_hint()?);

    two_pods_are_mistaken_for_each_other(bed)?;
    assert!(loads(&cards)? == 4 || has_lacked_a_hint()?, "{} loads", loads(&cards)?);
    a_pod_comes_while_the_controller_is_silent(bed)
}

/// The first pod is changed after the second has come, and before kubelet has seen either.
fn two_pods_are_mistaken_for_each_other(bed: &Testbed) -> Result<()> {
    let kubelet = &bed.cluster.node()?.kubelet;
    kubelet.pause()?;
    for (name, function) in [("first", NLB0), ("second", NLB3)] {
        bed.kube.apply(&Pod::requesting(name, function).reporting_ports(bed.cards()?).with("nodeName", json!(NODE)))?;
    }
    bed.kube.nudge("first")?;
    kubelet.resume()?;
    assert_eq!([bed.function_found("first")?, bed.function_found("second")?], [NLB0, NLB3]);
    wait_for_labels(bed, &[], false)?;
    bed.kube.run(&["delete", "pods", "first", "second"]).map(drop)
}

fn a_pod_comes_while_the_controller_is_silent(bed: &Testbed) -> Result<()> {
    let controller = &bed.gatefold()?.controllers.replicas[0];
    controller.pause()?;
    bed.submit("user", NLB3)?;
    eventually("kubelet to admit the pod", || {
        let status = &bed.kube.get("pod/user")?["status"];
        ensure!(status["startTime"].is_string() && status["phase"] == "Pending", "{status}");
        Ok(())
    })?;
    controller.resume()?;
    assert_eq!(bed.function_found("user")?, NLB3);
    Ok(())
}

fn a_pod_of_higher_priority_takes_a_held_port_and_gets_its_own_function(bed: &Testbed) -> Result<()> {
    let (kube, [card]) = (&bed.kube, bed.plug()?);
    bed.start_agent("region")?;
    map_functions(bed)?;
    kube.run(&["create", "priorityclass", "urgent", "--value=1000"])?;
    assert_eq!(bed.run_pod("batch", NLB3)?, NLB3);

    let urgent = Pod::requesting("urgent", NLB0).reporting_ports(bed.cards()?);
    kube.apply(&urgent.with("priorityClassName", json!("urgent")))?;
    kube.wait_for_event("batch", "Preempted")?;
    assert_eq!(bed.function_found("urgent")?, NLB0);
    bed.wait_for_holder(&card, "urgent")?;
    kube.delete("priorityclass/urgent")
}

fn labels_follow_the_cards_the_agent_and_the_switch(bed: &Testbed) -> Result<()> {
    let [first, second] = bed.plug()?;
    let (controllers, other) = (&bed.gatefold()?.controllers, free_address()?);
    let either = format!("--controller=https://{},https://{other}", controllers.addresses[0]);
    let agent = bed.start_agent_with("region", &[&either])?;
    map_functions(bed)?;
    wait_for_labels(bed, &[], true)?;
    run_to_the_end(bed, NLB3)?;
    let (loaded, blank) = if first.port(0)?.afu == NLB3 { (first, second) } else { (second, first) };
    wait_for_labels(bed, &[NLB3], true)?;
    bed.kube.run(&["create", "role", "team", "--verb=list", "--resource=acceleratorfunctions"])?;
    bed.kube.run(&["create", "rolebinding", "team", "--role=team", "--user=team"])?;
    let system = bed.kube.in_namespace(SYSTEM_NAMESPACE);
    system.run(&["create", "rolebinding", "team", "--role=gatefold-capacity-viewer", "--user=team"])?;
    wait_for_counts(bed, "functions -ojson --as=team", json!([0, 1]))?;

    bed.kube.run(&["label", "node", NODE, &format!("loaded.gatefold.dev/{NLB0}={ARRIA10}")])?;
    blank.overheat()?;
    wait_for_labels(bed, &[NLB3], false)?;
    fpga(&bed.kube, &format!("cordon {NODE} {}", loaded.address))?.is(0, &[])?;
    wait_for_labels(bed, &[], false)?;
    fpga(&bed.kube, &format!("uncordon {NODE} {}", loaded.address))?.is(0, &[])?;
    wait_for_labels(bed, &[NLB3], false)?;

    let switched_off = bed.gatefold()?.extra_controller(other, &["--placement=false"])?;
    switched_off.wait_until_ready()?;
    controllers.replicas[0].terminate()?;
    wait_for_labels(bed, &[], false)?;
    wait_for_counts(bed, "functions -ojson --as=team", json!([null, null]))?;
    switched_off.terminate()?;
    controllers.revive()?;
    wait_for_labels(bed, &[NLB3], false)?;

    agent.kill()?;
    bed.start_agent_with("region", &["--placement=false"])?;
    wait_for_labels(bed, &[], false)
}
