//! What is refused before the controller acts on it.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::fixtures::*;
use crate::{Testbed, expect::fails_with, kubectl::condition, wait::eventually};

const EVERY_KIND: &[&str] = &["configmaps", "services", "deployments"];

fn apply_as(bed: &Testbed, user: &str, application: &Value) -> Result<String> {
    bed.kube.run_with_input(&["apply", "--filename=-", "--as", user], &application.to_string())
}

pub fn one_stored_before_the_policy_waits_for_someone_who_may_approve_it(bed: &Testbed) -> Result<()> {
    remove_policy(bed)?;
    grant(&bed.kube, "guest", &["get"], EVERY_KIND)?;
    let mut early = application([config_map("settings", "red")], json!([]));
    early["metadata"]["annotations"] = json!({"gatefold.dev/approved": "true"});
    eventually("the policy to lapse", || apply_as(bed, "guest", &early))?;
    bed.kube.wait_for_reason(APPLICATION, "Ready", "PolicyMissing", &["gatefold-applications"])?;

    install_policy(bed)?;
    let held = bed.kube.wait_for_reason(APPLICATION, "Ready", "NotApproved", &[])?;
    assert_eq!(made(&bed.kube, ".kind")?, []);
    let advice = condition(&held, "Ready")["message"].as_str().and_then(|message| message.rsplit(' ').next());
    let approve = ["annotate", "--overwrite", APPLICATION, advice.context("the condition has no message")?];
    fails_with(bed.kube.run(&[&approve[..], &["--as=guest"]].concat()), &["guest may not create configmaps"])?;
    bed.kube.run(&approve)?;
    wait_until_made(&bed.kube, &["ConfigMap/settings"])
}

pub fn an_author_needs_the_rights_that_the_controller_would_use(bed: &Testbed) -> Result<()> {
    let _fleet = prepare(bed)?;
    let small = |colour| application([config_map("settings", colour)], json!([]));
    let whole = application([config_map("settings", "red"), service(), deployment(Some(0))], json!([{"name": "a"}]));

    grant(&bed.kube, "ann", &["create"], &["configmaps", "services"])?;
    fails_with(apply_as(bed, "ann", &whole), &["ann may not create deployments in", &bed.kube.namespace])?;
    apply_as(bed, "ann", &small("red"))?;
    fails_with(apply_as(bed, "ann", &small("blue")), &["ann may not patch configmaps"])?;

    grant(&bed.kube, "bob", &["create", "patch", "delete"], EVERY_KIND)?;
    apply_as(bed, "bob", &whole)?;
    wait_until_made(&bed.kube, &["ConfigMap/settings", "Deployment/web-a", "Service/web"])?;

    // What remains is hers to write, but the change would prune what is not.
    grant(&bed.kube, "cat", &["create", "patch", "delete"], &["configmaps"])?;
    fails_with(apply_as(bed, "cat", &small("red")), &["cat may not", "deployments"])?;
    bed.kube.run(&["label", APPLICATION, "seen=yes", "--as=cat"])?;

    bed.kube.run(&["create", "rolebinding", "dan", "--clusterrole=edit", "--user=dan"])?;
    eventually("the role edit to cover applications", || apply_as(bed, "dan", &small("blue")))?;
    wait_until_made(&bed.kube, &["ConfigMap/settings"])
}

pub fn bad_input_is_named_when_it_is_applied(bed: &Testbed) -> Result<()> {
    let _fleet = prepare(bed)?;
    let good = application([deployment(Some(0)), service()], json!([{"name": "a", "overrides": {}}]));
    let overrides = "/spec/pools/0/overrides";
    for (pointer, value, cause) in [
        ("/metadata/name", json!("n".repeat(64)), "at most 63 characters"),
        ("/spec/pools", json!([{"name": "a"}, {"name": "a"}]), r#"Duplicate value: {"name":"a"}"#),
        ("/spec/manifests/1/kind", json!("Secret"), r#"Unsupported value: "Secret""#),
        ("/spec/manifests/1/apiVersion", json!("serving.example/v1"), "apiVersion must be"),
        ("/spec/manifests/1", deployment(None), "web is listed twice"),
        ("/spec/manifests/1/metadata", json!({"name": "web", "namespace": "default"}), "only in its own namespace"),
        (overrides, json!({"replica": 1}), "overrides.replica\""),
        (overrides, json!({"replicas": -1}), "overrides.replicas"),
        (overrides, json!({"images": [{"component": "Tag"}]}), "need a value"),
        (overrides, json!({"images": [{"component": "Repository", "operator": "Remove"}]}), "without its Repository"),
        (overrides, json!({"nodeSelector": {"gatefold.dev/pool": "b"}}), "is set from the pool's name"),
    ] {
        let mut bad = good.clone();
        *bad.pointer_mut(pointer).context(pointer)? = value;
        fails_with(bed.kube.run_with_input(&["create", "--filename=-"], &bad.to_string()), &[cause])?;
    }
    deploy(&bed.kube, &good)
}
