//! Which nodes a pool has, and what it does to them.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use super::fixtures::*;
use crate::{
    Testbed,
    cluster::NODE,
    daemons::MODE_ANNOTATION,
    ids::NLB0_RESOURCE,
    wait::{consistently, eventually_eq},
};

pub fn members_are_labelled_until_they_leave_or_the_pool_goes(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    fleet.node("named", json!({"topology.kubernetes.io/zone": "z"}))?;
    fleet.node("selected", json!({"card": "s10"}))?;
    fleet.node("other", json!({"card": "a10"}))?;
    fleet.pool("empty", json!({}))?;
    let selector = json!({"matchExpressions": [{"key": "card", "operator": "In", "values": ["s10"]}]});
    fleet.pool("p", json!({"nodes": ["named"], "selector": selector}))?;
    fleet.wait_for_member("named", Some("p"))?;
    fleet.wait_for_member("selected", Some("p"))?;
    fleet.wait_for_status("p", "nodes", 2)?;
    fleet.wait_for_status("empty", "nodes", 0)?;
    fleet.wait_for_member("other", None)?;

    fleet.node("selected", json!({"card": "none"}))?;
    fleet.wait_for_member("selected", None)?;
    fleet.node("other", json!({"card": "s10"}))?;
    fleet.wait_for_member("other", Some("p"))?;
    fleet.pool("p", json!({"nodes": ["named"]}))?;
    fleet.wait_for_member("other", None)?;

    // The label goes even if no controller sees the deletion happen.
    let controller = &bed.gatefold()?.controllers.replicas[0];
    controller.terminate()?;
    bed.kube.run(&["delete", "fpgapool/p", "--wait=false"])?;
    controller.restart()?;
    fleet.wait_for_member("named", None)?;
    assert_eq!(bed.kube.get("node/named")?["metadata"]["labels"]["topology.kubernetes.io/zone"], "z");
    Ok(())
}

pub fn the_first_claim_holds_and_the_loser_names_the_owner(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    fleet.node("wanted", json!({}))?;
    // The loser is the older pool, and the first by name.
    fleet.pool("a", json!({}))?;
    fleet.pool("b", json!({"nodes": ["wanted"]}))?;
    fleet.wait_for_member("wanted", Some("b"))?;
    fleet.pool("a", json!({"nodes": ["wanted"]}))?;
    fleet.wait_for_status("a", "conflicts", json!([{"node": "wanted", "owner": "b"}]))?;
    fleet.wait_for_status("a", "nodes", 0)?;
    fleet.wait_for_member("wanted", Some("b"))?;

    bed.kube.delete("fpgapool/b")?;
    fleet.wait_for_member("wanted", Some("a"))?;
    fleet.wait_for_status("a", "conflicts", json!([]))
}

pub fn a_label_from_an_autoscalers_template_is_honoured(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    let selector = json!({"selector": {"matchLabels": {"card": "s10"}}});
    fleet.pool("a", selector.clone())?;
    fleet.pool("b", selector)?;
    fleet.node("both", json!({"card": "s10", "gatefold.dev/pool": "b"}))?;
    fleet.wait_for_status("a", "conflicts", json!([{"node": "both", "owner": "b"}]))?;
    // The label that the selector needs may come later, from feature discovery.
    fleet.node("early", json!({"gatefold.dev/pool": "b"}))?;
    fleet.wait_for_status("b", "nodes", 2)?;
    fleet.wait_for_member("early", Some("b"))?;
    fleet.wait_for_member("both", Some("b"))
}

pub fn the_annotation_overrides_the_pool_which_overrides_the_flag(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    bed.plug::<1>()?;
    bed.start_agent("af")?;
    bed.wait_for_inventory("/mode", "af")?;
    fleet.pool("p", json!({"nodes": [NODE], "mode": "region"}))?;
    bed.wait_for_inventory("/mode", "region")?;
    bed.gatefold()?.set_mode(NODE, "af")?;
    bed.wait_for_inventory("/mode", "af")?;
    fleet.pool("p", json!({"nodes": [NODE], "mode": "regiondevel"}))?;
    bed.kube.run(&["annotate", "node", NODE, &format!("{MODE_ANNOTATION}-")])?;
    bed.wait_for_inventory("/mode", "regiondevel")?;
    fleet.pool("p", json!({"nodes": [NODE], "mode": "region"}))?;
    bed.wait_for_inventory("/mode", "region")?;
    bed.kube.delete("fpgapool/p")?;
    bed.wait_for_inventory("/mode", "af")
}

pub fn the_status_counts_ready_nodes_and_healthy_devices(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    let [card, _] = bed.plug()?;
    bed.start_agent("af")?;
    fleet.node("cardless", json!({}))?;
    fleet.pool("p", json!({"nodes": [NODE, "cardless"]}))?;
    let devices = |healthy: u32| json!([{"name": NLB0_RESOURCE, "devices": 2, "healthyDevices": healthy}]);
    // A device is of no use while its node is not ready.
    fleet.wait_for_status("p", "resources", devices(0))?;
    fleet.wait_for_status("p", "nodes", 2)?;
    fleet.wait_for_status("p", "readyNodes", 0)?;

    let ready = r#"--patch={"status": {"conditions": [{"type": "Ready", "status": "True"}]}}"#;
    bed.kube.run(&["patch", "node", NODE, "--subresource=status", ready])?;
    fleet.wait_for_status("p", "readyNodes", 1)?;
    fleet.wait_for_status("p", "resources", devices(2))?;
    card.overheat()?;
    fleet.wait_for_status("p", "resources", devices(1))
}

pub fn absent_nodes_are_named_in_bounded_size_and_join_when_they_come(bed: &Testbed) -> Result<()> {
    let fleet = Fleet(&bed.kube);
    let names: Vec<_> = (100..200).map(|number| format!("n{number}")).collect();
    fleet.pool("a", json!({"nodes": names}))?;
    fleet.pool("b", json!({"nodes": ["late"]}))?;
    fleet.wait_for_status("a", "absentNodes", json!(names[..32]))?;
    fleet.wait_for_status("b", "absentNodes", json!(["late"]))?;

    fleet.node("late", json!({}))?;
    fleet.wait_for_member("late", Some("b"))?;
    fleet.wait_for_status("b", "absentNodes", json!([]))?;
    bed.kube.delete("node/late")?;
    fleet.wait_for_status("b", "absentNodes", json!(["late"]))
}

pub fn applications_are_left_alone_unless_enabled(bed: &Testbed) -> Result<()> {
    eventually_eq("a leader", 1.0, || {
        bed.gatefold()?.controllers.replicas[0].metric("gatefold_controller_leader", &[])
    })?;
    bed.kube.apply(&application([config_map("settings", "red")], json!([])))?;
    consistently(Duration::from_secs(2), "nothing is made", || {
        ensure!(made(&bed.kube, ".kind")?.is_empty());
        Ok(())
    })
}
