use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    cluster::NODE,
    expect::fails_with,
    ids::*,
    manifest::{MAIN, Pod, function, object},
    simulator::CardSpec,
    testbed::Testbed,
    wait::{consistently, eventually},
};

fn set_cordons(bed: &Testbed, node: &str, cordons: Value, flags: &[&str]) -> Result<Value> {
    let patch = format!("--patch={}", json!({"spec": {"cordons": cordons}}));
    let stored =
        bed.kube.run(&[&["patch", "fpganode", node, "--type=merge", "--output=json", &patch], flags].concat())?;
    Ok(serde_json::from_str::<Value>(&stored)?["spec"]["cordons"].take())
}

/// Gives a user some verbs on `fpganodes`, through a ClusterRole and a binding of the same name.
fn grant(bed: &Testbed, user: &str, verbs: &str) -> Result<()> {
    let verbs = Vec::from_iter(verbs.split(','));
    let rules = json!([{"apiGroups": ["gatefold.dev"], "resources": ["fpganodes"], "verbs": verbs}]);
    bed.kube.apply(&json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": user}, "rules": rules}))?;
    bed.kube.run(&["create", "clusterrolebinding", user, "--clusterrole", user, "--user", user]).map(drop)
}

pub fn cordons_need_their_verb_and_the_server_owns_their_time(bed: &Testbed) -> Result<()> {
    let (kube, node) = (&bed.kube, "rack-7");
    bed.cards()?.plug(CardSpec::dfl(SLOTS[0]))?;
    let start_agent = || bed.gatefold()?.start_agent(node, bed.cards()?.root(), "af", &[]);
    let agent = start_agent()?;
    eventually("the FpgaNode", || kube.get(&format!("fpganode/{node}")))?;
    grant(bed, "editor", "get,patch,delete")?;
    grant(bed, "operator", "get,patch,cordon")?;
    const FORGED: &str = "2001-01-01T00:00:00Z";
    let cordon = |reason| json!([{"pciAddress": SLOTS[0], "reason": reason, "since": FORGED}]);
    let needs_verb = &["editor needs the verb cordon on fpganodes/rack-7"];

    eventually("the policy and the webhook", || {
        fails_with(set_cordons(bed, node, cordon("fan"), &["--as=editor", "--dry-run=server"]), needs_verb)?;
        ensure!(set_cordons(bed, node, cordon("fan"), &["--as=operator", "--dry-run=server"])?[0]["since"] != FORGED);
        Ok(())
    })?;
    let since = set_cordons(bed, node, cordon("fan"), &["--as=operator"])?[0]["since"].clone();
    assert!(since.as_str().is_some_and(|since| since > "2025"), "{since}");
    assert_eq!(set_cordons(bed, node, cordon("new fan"), &["--as=operator"])?[0]["since"], since);

    fails_with(set_cordons(bed, node, json!([]), &["--as=editor"]), needs_verb)?;
    fails_with(kube.run(&["delete", "fpganode", node, "--as=editor"]), needs_verb)?;
    let orphan = r#"--patch=[{"op": "add", "path": "/metadata/ownerReferences", "value": [
        {"apiVersion": "v1", "kind": "Node", "name": "none", "uid": "none"}]}]"#;
    fails_with(kube.run(&["patch", "fpganode", node, "--type=json", orphan, "--as=editor"]), needs_verb)?;
    kube.run(&["label", "fpganode", node, "rack=7", "--as=editor"])?;
    let (inventory, owner) = (format!("fpganode/{node}"), "/metadata/ownerReferences/0/name");
    kube.wait_for_field(&inventory, owner, Value::Null)?;
    set_cordons(bed, node, json!([]), &["--as=operator"])?;
    kube.wait_for_field(&inventory, owner, node)?;
    set_cordons(bed, node, cordon("retired"), &["--as=operator"])?;
    kube.wait_for_field(&inventory, owner, Value::Null)?;

    kube.delete(&format!("node/{node}"))?;
    consistently(Duration::from_secs(3), "the cordon outlives the Node", || {
        ensure!(kube.get(&inventory)?["spec"]["cordons"][0]["reason"] == "retired", "it has changed");
        Ok(())
    })?;
    // The second card shows that the report is the new agent's, which has no ledger to remember the cordon by.
    agent.kill()?;
    std::fs::remove_dir_all(bed.sandbox.path(&format!("agents/{node}/state")))?;
    bed.cards()?.plug(CardSpec::dfl(SLOTS[1]))?;
    start_agent()?;
    kube.wait_for_field(&inventory, "/status/cards/1/pciAddress", SLOTS[1])?;
    kube.wait_for_field(&inventory, "/status/cards/0/devices/0/reason", "Cordoned")?;

    kube.delete(&format!("node/{node}"))?;
    set_cordons(bed, node, json!([]), &["--as=operator"])?;
    eventually("the FpgaNode to go with its last cordon", || {
        fails_with(kube.get(&format!("fpganode/{node}")), &["not found"])
    })?;
    kube.run(&["delete", "clusterrolebindings,clusterroles", "editor", "operator"]).map(drop)
}

pub fn shares_need_their_own_verb(bed: &Testbed) -> Result<()> {
    let (kube, inventory) = (&bed.kube, "fpganode/rack-8");
    grant(bed, "cordoner", "get,patch,delete,cordon")?;
    grant(bed, "sharer", "get,patch,delete,share")?;
    let share = json!({"pciAddress": SLOTS[0], "namespace": "team-a", "name": "vadd", "maxPods": 2});
    kube.apply(&object("FpgaNode", "rack-8", json!({"shares": [share]})))?;

    let hand_over = r#"--patch=[{"op": "replace", "path": "/spec/shares/0/namespace", "value": "team-b"}]"#;
    let unshare = r#"--patch=[{"op": "remove", "path": "/spec/shares"}]"#;
    for change in [
        &["patch", inventory, "--type=json", hand_over][..],
        &["patch", inventory, "--type=json", unshare],
        &["delete", inventory],
    ] {
        let try_as = |user| kube.run(&[change, &["--dry-run=server", "--as", user]].concat());
        eventually("the roles and the policy", || {
            fails_with(try_as("cordoner"), &["cordoner needs the verb share on fpganodes/rack-8"])?;
            try_as("sharer")
        })?;
    }
    kube.delete(inventory)?;
    kube.run(&["delete", "clusterrolebindings,clusterroles", "cordoner", "sharer"]).map(drop)
}

pub fn a_cordon_spares_its_holder_and_outlasts_the_controller(bed: &Testbed) -> Result<()> {
    let kube = &bed.kube;
    let cordoned = bed.cards()?.plug(CardSpec::dfl(SLOTS[0]))?;
    let agent = bed.start_agent("af")?;
    kube.apply(&function("nlb0", ARRIA10, NLB0, "af"))?;
    kube.start(&Pod::requesting("holder", "nlb0"))?;
    kube.wait_for_field(&format!("fpganode/{NODE}"), "/status/cards/0/devices/0/holder/pod", "holder")?;
    let free = bed.cards()?.plug(CardSpec::dfl(SLOTS[1]))?;
    set_cordons(bed, NODE, json!([{"pciAddress": SLOTS[0]}]), &[])?;
    bed.wait_for_device(&cordoned, "reason", "Cordoned")?;
    bed.wait_for_device(&free, "healthy", true)?;
    kube.wait_for_allocatable(NODE, NLB0_RESOURCE, 1)?;

    // The scheduler subtracts the holder from the one healthy device, so the free card stands idle until it ends.
    kube.apply(&Pod::requesting("neighbour", "nlb0"))?;
    bed.wait_until_unschedulable("neighbour", NLB0_RESOURCE)?;
    assert_eq!(bed.devices_in("holder", MAIN)?, [cordoned.device_id(0)]);
    kube.delete("pod/holder")?;
    kube.wait_until_running("neighbour")?;
    assert_eq!(bed.devices_in("neighbour", MAIN)?, [free.device_id(0)]);
    kube.delete("pod/neighbour")?;

    bed.gatefold()?.controllers.kill_all()?;
    agent.restart()?;
    agent.wait_for_metric(
        "gatefold_device_healthy",
        &[("device", &cordoned.device_id(0)), ("reason", "Cordoned")],
        0.0,
    )?;
    agent.wait_until_ready()?;
    kube.wait_for_allocatable(NODE, NLB0_RESOURCE, 1)?;
    kube.start(&Pod::requesting("later", "nlb0"))?;
    assert_eq!(bed.devices_in("later", MAIN)?, [free.device_id(0)]);

    bed.gatefold()?.controllers.revive()?;
    set_cordons(bed, NODE, json!([]), &[])?;
    kube.wait_for_allocatable(NODE, NLB0_RESOURCE, 2)
}
