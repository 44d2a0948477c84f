//! Keeping an application's objects as they are rendered, and leaving all else alone.

use anyhow::Result;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::{Testbed, expect::fails_with, image::BUSYBOX, manifest::MAIN};

const IMAGE: &str = "/spec/template/spec/containers/0/image";

fn states(application: &Value) -> Vec<String> {
    let objects = application["status"]["objects"].as_array().into_iter().flatten();
    objects.map(|object| format!("{} {}", object["name"], object["state"]).replace('"', "")).collect()
}

pub fn drift_is_corrected_and_everything_goes_with_the_application(bed: &Testbed) -> Result<()> {
    let (_fleet, kube) = (prepare(bed)?, &bed.kube);
    let manifests = [deployment(Some(0)), service(), config_map("settings", "red")];
    deploy(kube, &application(manifests, json!([{"name": "a"}])))?;
    assert_eq!(states(&kube.get(APPLICATION)?), ["settings Available", "web Available", "web-a Available"]);

    kube.run(&["annotate", "deployment/web-a", "note=mine"])?;
    kube.run(&["set", "image", "deployment/web-a", "main=other:1"])?;
    kube.wait_for_field("deployment/web-a", IMAGE, BUSYBOX)?;
    assert_eq!(kube.get("deployment/web-a")?["metadata"]["annotations"]["note"], "mine");
    kube.run(&["patch", "configmap/settings", r#"--patch={"data": {"colour": "blue"}}"#])?;
    kube.wait_for_field("configmap/settings", "/data/colour", "red")?;
    let all = ["ConfigMap/settings", "Deployment/web-a", "Service/web"];
    kube.run(&["label", "configmap/settings", "gatefold.dev/application-"])?;
    wait_until_made(kube, &all)?;
    kube.run(&["delete", "service/web", "--wait=false"])?;
    wait_until_made(kube, &all)?;

    kube.delete(APPLICATION)?;
    wait_until_made(kube, &[])
}

pub fn replicas_are_left_to_an_autoscaler_unless_given(bed: &Testbed) -> Result<()> {
    let (_fleet, kube) = (prepare(bed)?, &bed.kube);
    let replicas_after = |overrides: Value| {
        kube.apply(&application([deployment(None)], json!([{"name": "a", "overrides": overrides}])))?;
        kube.wait_for_reason(APPLICATION, "Ready", "Progressing", &["Deployment web-a"])?;
        anyhow::Ok(kube.get("deployment/web-a")?["spec"]["replicas"].take())
    };
    let scale = || kube.run(&["scale", "deployment/web-a", "--replicas=3"]);
    assert_eq!(replicas_after(json!({"replicas": 2}))?, 2);
    assert_eq!(replicas_after(json!({}))?, 2, "letting go of the number must not reset it");
    scale()?;
    assert_eq!(replicas_after(json!({"nodeSelector": {"rack": "2"}}))?, 3);

    assert_eq!(replicas_after(json!({"replicas": 1}))?, 1);
    scale()?;
    kube.wait_for_field("deployment/web-a", "/spec/replicas", 1)
}

pub fn pruning_goes_by_identity_and_waits_while_anything_fails(bed: &Testbed) -> Result<()> {
    let (fleet, kube) = (prepare(bed)?, &bed.kube);
    let (web, settings, both) =
        (deployment(Some(0)), config_map("settings", "red"), json!([{"name": "a"}, {"name": "b"}]));
    deploy(kube, &application([web.clone(), service(), settings.clone()], both))?;
    let identities = || made(kube, ".metadata.uid}/{.metadata.generation");
    let before = identities()?;
    deploy(kube, &application([settings, service(), web.clone()], json!([{"name": "b"}, {"name": "a"}])))?;
    assert_eq!(identities()?, before);

    let overriding = |overrides| json!([{"name": "a", "overrides": overrides}]);
    for (pools, cause) in [
        (overriding(json!({"args": [{"container": "mian", "value": ["x"]}]})), r#"container "mian""#),
        (overriding(json!({"resources": [{"container": MAIN, "limits": {"cpu": -1}}]})), "limits[cpu]"),
        (json!([{"name": "c"}]), "there is no FpgaPool named c"),
    ] {
        // Another object is still kept up to date.
        kube.apply(&application([web.clone(), config_map("settings", cause)], pools))?;
        kube.wait_for_reason(APPLICATION, "Ready", "Failed", &[cause])?;
        assert_eq!(identities()?, before);
        assert_eq!(kube.get("configmap/settings")?["data"]["colour"], cause);
    }
    let expected = ["settings Available", "web Retained", "web-a Retained", "web-b Retained", "web-c Failed"];
    assert_eq!(states(&kube.get(APPLICATION)?), expected);

    fleet.pool("c", json!({}))?;
    wait_until_made(kube, &["ConfigMap/settings", "Deployment/web-c"])?;
    assert_eq!(identities()?[0], before[0]);
    kube.delete("fpgapool/c")?;
    kube.wait_for_reason(APPLICATION, "Ready", "Failed", &["there is no FpgaPool named c"])?;
    wait_until_made(kube, &["ConfigMap/settings", "Deployment/web-c"])
}

pub fn a_foreign_object_is_neither_taken_over_nor_pruned(bed: &Testbed) -> Result<()> {
    let (_fleet, kube) = (prepare(bed)?, &bed.kube);
    let mut foreign = config_map("theirs", "green");
    foreign["metadata"]["labels"] = json!({"gatefold.dev/application": "shop"});
    kube.apply(&foreign)?;
    let before = kube.get("configmap/theirs")?;

    // The controller relies on this to create an object only if none has appeared since it looked.
    foreign["metadata"]["resourceVersion"] = "1".into();
    fails_with(kube.apply(&foreign), &["the object has been modified"])?;

    kube.apply(&application([config_map("theirs", "red")], json!([])))?;
    kube.wait_for_reason(APPLICATION, "Ready", "Failed", &["ConfigMap theirs", "does not belong to this application"])?;
    deploy(kube, &application([config_map("ours", "red")], json!([])))?;
    assert_eq!(kube.get("configmap/theirs")?, before);
    Ok(())
}

pub fn an_undecodable_application_holds_up_no_other(bed: &Testbed) -> Result<()> {
    let (_fleet, kube) = (prepare(bed)?, &bed.kube);
    // The schema allows any integer here.
    let overrides = json!({"resources": [{"container": MAIN, "limits": {"memory": 1_u64 << 40}}]});
    let mut odd = application([deployment(Some(0))], json!([{"name": "a", "overrides": overrides}]));
    odd["metadata"]["name"] = "odd".into();
    kube.apply(&odd)?;
    kube.wait_for_reason(
        "fpgaapplication/odd",
        "Ready",
        "Invalid",
        &["spec.pools[0].overrides.resources[0].limits.memory"],
    )?;
    deploy(kube, &application([service()], json!([])))
}
