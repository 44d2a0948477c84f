//! What the chart makes of its values. Nothing is installed: the API server only says whether it would take an object.

use std::fs;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    Testbed, checkout, cluster::Level, daemons::SYSTEM_NAMESPACE, expect::fails_with, image::PARTS, process::run,
    runner::Suite, testbed::Setup, tests,
};

pub const SUITE: Suite = Suite {
    name: "chart_values",
    setup: Setup { level: Level::ControlPlane, cards: false, gatefold: None },
    tests: tests![
        each_part_takes_the_usual_values_and_keeps_its_selector,
        an_image_is_named_by_the_part_then_the_chart_then_its_parent,
        pods_are_kept_to_the_architectures_that_have_images,
        each_platforms_file_gives_what_it_needs_in_valid_objects,
        a_cards_file_arrives_byte_for_byte_in_any_encoding,
        registries_and_alveo_resets_reach_their_daemons,
        the_last_releases_values_give_what_the_defaults_give,
        values_that_could_not_work_are_refused,
        a_value_that_is_left_empty_is_taken_as_empty_or_named,
        the_notes_name_values_that_have_no_effect,
    ],
};

#[derive(Debug, PartialEq)]
struct Objects(Vec<Value>);

impl Objects {
    fn find(&self, kind: &str, name: &str) -> &Value {
        let is_it = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == name;
        self.0.iter().find(is_it).unwrap_or(&Value::Null)
    }

    fn workload(&self, part: &str) -> &Value {
        self.find(if part == "agent" { "DaemonSet" } else { "Deployment" }, &format!("gatefold-{part}"))
    }

    fn pod(&self, part: &str) -> &Value {
        &self.workload(part)["spec"]["template"]["spec"]
    }

    fn container(&self, part: &str) -> &Value {
        &self.pod(part)["containers"][0]
    }

    fn has_flag(&self, part: &str, flag: &str) -> bool {
        each(&self.container(part)["args"]).any(|given| given == flag)
    }

    fn volume(&self, part: &str, name: &str) -> &Value {
        named(&self.pod(part)["volumes"], name)
    }

    /// Has the API server check those objects that `known` lacks, with no unknown field let through.
    fn check_beyond(&self, bed: &Testbed, known: &Self) -> Result<()> {
        let new: String = self.0.iter().filter(|object| !known.0.contains(object)).map(Value::to_string).collect();
        let create = ["create", "--dry-run=server", "--validate=strict", "--filename=-"];
        bed.kube.create_namespace(SYSTEM_NAMESPACE)?.run_with_input(&create, &new).map(drop)
    }
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    each(list).find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

fn helm_template(bed: &Testbed, chart: &str, values: &Value, flags: &[&str]) -> Result<Objects> {
    let values = bed.sandbox.write("values.json", values.to_string())?;
    let command = ["template", "gatefold", chart, "--values", &values];
    let yaml = bed.kube.in_namespace(SYSTEM_NAMESPACE).helm(&[&command, flags].concat())?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&yaml).context("cannot read what Helm rendered")?;
    Ok(Objects(objects.into_iter().filter(|object| !object.is_null()).collect()))
}

/// Without the CRDs, which take most of the time.
fn render_with(bed: &Testbed, values: &Value, flags: &[&str]) -> Result<Objects> {
    let chart = checkout("deploy/chart").display().to_string();
    helm_template(bed, &chart, values, &[&["--set=crds.install=false"], flags].concat())
}

fn render(bed: &Testbed, values: Value) -> Result<Objects> {
    render_with(bed, &values, &[])
}

/// Returns the path of the copy, which is at `name` in the sandbox's folder.
fn copy_chart(bed: &Testbed, name: &str) -> Result<String> {
    let copy = bed.sandbox.path(name);
    fs::create_dir_all(&copy)?;
    run("cp", &["--recursive", "--no-target-directory", &checkout("deploy/chart").to_string_lossy(), &copy])?;
    Ok(copy)
}

fn each_part_takes_the_usual_values_and_keeps_its_selector(bed: &Testbed) -> Result<()> {
    let spread = json!([{"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}]);
    let strategy = |part| json!({"type": if part == "agent" { "OnDelete" } else { "Recreate" }});
    let mut values = json!({"commonLabels": {"org": "lab"}});
    for part in PARTS {
        values[part] = json!({
            "labels": {"workload": part},
            "annotations": {"note": part},
            "podLabels": {"team": part},
            "serviceAccount": {"annotations": {"role": part}},
            "podSecurityContext": {"fsGroup": 7, "runAsGroup": 0},
            "securityContext": {"readOnlyRootFilesystem": false, "capabilities": {"add": ["IPC_LOCK"]}},
            "updateStrategy": strategy(part),
            "extraVolumes": [{"name": "more", "configMap": {"name": part}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        });
    }
    values["webhook"]["topologySpreadConstraints"] = spread.clone();
    values["webhook"]["podSecurityContext"]["runAsUser"] = Value::Null;
    let objects = render(bed, values)?;
    objects.check_beyond(bed, &Objects(Vec::new()))?;

    for object in &objects.0 {
        let labels = &object["metadata"]["labels"];
        let standard =
            ["name", "instance", "part-of", "managed-by"].map(|key| &labels[format!("app.kubernetes.io/{key}")]);
        assert_eq!(json!(standard), json!(["gatefold", "gatefold", "gatefold", "Helm"]), "{object}");
        assert!(labels["org"] == "lab" && labels["helm.sh/chart"].is_string(), "{object}");
    }
    for part in PARTS {
        let (workload, container) = (objects.workload(part), objects.container(part));
        let (metadata, spec) = (&workload["metadata"], &workload["spec"]);
        let released = json!({"app.kubernetes.io/name": "gatefold", "app.kubernetes.io/component": part});
        assert_eq!(spec["selector"], json!({"matchLabels": released}));
        let labels = &spec["template"]["metadata"]["labels"];
        assert!(labels["org"] == "lab" && labels["helm.sh/chart"].is_null(), "{labels}");
        let account = &objects.find("ServiceAccount", &format!("gatefold-{part}"))["metadata"];
        let given = json!([
            metadata["labels"]["workload"],
            metadata["annotations"]["note"],
            labels["team"],
            account["annotations"]["role"],
            objects.volume(part, "more")["configMap"]["name"],
        ]);
        assert_eq!(given, Value::from(vec![part; 5]));
        assert_eq!(named(&container["volumeMounts"], "more")["mountPath"], "/more");
        assert_eq!(spec[if part == "agent" { "updateStrategy" } else { "strategy" }], strategy(part));
        let context = &container["securityContext"];
        assert_eq!(context["capabilities"], json!({"add": ["IPC_LOCK"], "drop": ["ALL"]}));
        assert!(context["readOnlyRootFilesystem"] == false && context["allowPrivilegeEscalation"] == false);
    }
    let contexts = json!([
        {"fsGroup": 7, "runAsGroup": 0, "runAsNonRoot": true, "runAsUser": 65532},
        {"fsGroup": 7, "runAsGroup": 0, "runAsNonRoot": true},
        {"fsGroup": 7, "runAsGroup": 0},
    ]);
    assert_eq!(json!(PARTS.map(|part| &objects.pod(part)["securityContext"])), contexts);
    assert_eq!(objects.pod("webhook")["topologySpreadConstraints"], spread);
    Ok(())
}

fn an_image_is_named_by_the_part_then_the_chart_then_its_parent(bed: &Testbed) -> Result<()> {
    let images = |objects: &Objects| {
        json!(PARTS.map(|part| ["image", "imagePullPolicy"].map(|field| &objects.container(part)[field])))
    };
    let digest = format!("sha256:{}", "ab".repeat(32));
    let without_registry = json!({
        "image": {"tag": "2"},
        "controller": {"image": {"repository": "own.test:5000/fpga/brain"}},
        "agent": {"image": {"tag": "3", "digest": digest}},
    });
    let expected = json!([
        ["own.test:5000/fpga/brain:2", "IfNotPresent"],
        ["gatefold/webhook:2", "Never"],
        [format!("gatefold/agent:3@{digest}"), "Never"],
    ]);
    assert_eq!(images(&render(bed, without_registry)?), expected);

    copy_chart(bed, "parent/charts/gatefold")?;
    let dependency = json!({"name": "gatefold", "version": "*", "condition": "gatefold.enabled"});
    let parent = json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    bed.sandbox.write("parent/Chart.yaml", parent.to_string())?;
    let through_parent = |own: Value| {
        let global = json!({"imageRegistry": "global.test/", "imagePullSecrets": ["a", {"name": "b"}]});
        helm_template(bed, &bed.sandbox.path("parent"), &json!({"global": global, "gatefold": own}), &[])
    };
    assert_eq!(through_parent(json!({"enabled": false}))?, Objects(Vec::new()));
    let agent = json!({"image": {"registry": "own.test", "pullPolicy": "Always"}});
    let objects =
        through_parent(json!({"enabled": true, "image": {"tag": "2", "pullSecrets": ["b"]}, "agent": agent}))?;
    let expected = json!([
        ["global.test/gatefold/controller:2", "IfNotPresent"],
        ["global.test/gatefold/webhook:2", "IfNotPresent"],
        ["own.test/gatefold/agent:2", "Always"],
    ]);
    assert_eq!(images(&objects), expected);
    assert_eq!(objects.pod("agent")["imagePullSecrets"], json!([{"name": "b"}, {"name": "a"}]));
    assert!(objects.find("CustomResourceDefinition", "fpganodes.gatefold.dev").is_object());

    let both = json!({"global": {"imageRegistry": "global.test"}, "image": {"registry": "chart.test", "tag": "2"}});
    assert_eq!(render(bed, both)?.container("agent")["image"], "chart.test/gatefold/agent:2");
    Ok(())
}

fn pods_are_kept_to_the_architectures_that_have_images(bed: &Testbed) -> Result<()> {
    let affinity = |terms: Value| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let any_of = |names: &[&str]| json!({"key": "kubernetes.io/arch", "operator": "In", "values": names});
    let (both, fpga) = (any_of(&["amd64", "arm64"]), json!({"key": "fpga", "operator": "Exists"}));
    let by_name = json!([{"key": "metadata.name", "operator": "In", "values": ["lab"]}]);
    let values = json!({
        "webhook": {"nodeSelector": {"kubernetes.io/arch": "ppc64le"}},
        "agent": {"affinity": affinity(json!([{"matchExpressions": [fpga]}, {"matchFields": by_name}, {}]))},
    });
    let objects = render(bed, values)?;
    assert_eq!(objects.pod("controller")["affinity"], affinity(json!([{"matchExpressions": [both]}])));
    assert_eq!(objects.pod("webhook")["affinity"], Value::Null);
    let terms = json!([{"matchExpressions": [fpga, both]}, {"matchExpressions": [both], "matchFields": by_name}, {}]);
    assert_eq!(objects.pod("agent")["affinity"], affinity(terms));

    let only_one = affinity(json!([{"matchExpressions": [any_of(&["amd64"])]}]));
    for (architectures, expected) in [(json!(["amd64"]), only_one), (json!([]), Value::Null)] {
        let objects = render(bed, json!({"architectures": architectures}))?;
        assert_eq!(PARTS.map(|part| &objects.pod(part)["affinity"]), [&expected; 3]);
    }
    Ok(())
}

fn each_platforms_file_gives_what_it_needs_in_valid_objects(bed: &Testbed) -> Result<()> {
    let values = json!({"mode": "region", "dra": {"enabled": true}, "networkPolicy": {"enabled": true}});
    let plain = render_with(bed, &values, &[])?;
    let quota = |objects: &Objects| objects.find("ResourceQuota", "gatefold-critical-pods")["spec"].clone();
    for file in fs::read_dir(checkout("deploy/chart/platforms"))? {
        let file = file?.path();
        let objects = render_with(bed, &values, &["--values", &file.to_string_lossy()])?;
        objects.check_beyond(bed, &plain)?;
        let host_path = |volume| &objects.volume("agent", volume)["hostPath"]["path"];
        let suits_selinux = objects.container("agent")["securityContext"]["seLinuxOptions"]["type"] == "spc_t"
            && objects.has_flag("agent", "--xclbin-label=system_u:object_r:container_file_t:s0");
        match &*file.file_stem().unwrap_or_default().to_string_lossy() {
            "k3s" | "rke2" => assert!(suits_selinux && host_path("runtime") == "/run/k3s/containerd"),
            "microk8s" => {
                assert_eq!(host_path("pod-resources"), "/var/snap/microk8s/common/var/lib/kubelet/pod-resources");
                assert_eq!(host_path("device-plugins"), "/var/lib/kubelet/device-plugins");
            }
            "talos" => {
                let volumes = each(&objects.pod("agent")["volumes"]);
                for made in volumes.map(|volume| &volume["hostPath"]).filter(|on| on["type"] == "DirectoryOrCreate") {
                    let path = made["path"].as_str().unwrap_or_default();
                    assert!(path.starts_with("/var/") || path.starts_with("/run/"), "{path} is read-only");
                }
            }
            "openshift" => {
                for part in ["controller", "webhook"] {
                    assert_eq!(objects.pod(part)["securityContext"], json!({"runAsNonRoot": true}));
                }
                let rule = &objects.find("Role", "gatefold-agent-scc")["rules"][0];
                assert_eq!(json!([rule["verbs"], rule["resourceNames"]]), json!([["use"], ["privileged"]]));
                let binding = objects.find("RoleBinding", "gatefold-agent-scc");
                assert_eq!(binding["subjects"][0]["name"], objects.pod("agent")["serviceAccountName"]);
                assert!(suits_selinux);
            }
            "eks" => {
                let pod = objects.pod("webhook");
                assert!(pod["hostNetwork"] == true && pod["dnsPolicy"] == "ClusterFirstWithHostNet");
                assert_eq!(objects.workload("webhook")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"], 1);
                let ingress = &objects.find("NetworkPolicy", "gatefold-controller")["spec"]["ingress"];
                assert!(each(ingress).any(|rule| *rule == json!({"ports": [{"port": "grpc"}]})), "{ingress}");
            }
            "gke" => {
                let classes = &quota(&objects)["scopeSelector"]["matchExpressions"][0]["values"];
                assert!(
                    PARTS.iter().all(|part| each(classes).any(|one| *one == objects.pod(part)["priorityClassName"]))
                );
                assert_eq!(named(&objects.container("webhook")["ports"], "https")["containerPort"], 10250);
                assert!(objects.has_flag("webhook", "--port=10250"));
            }
            other => anyhow::bail!("nothing is expected of the platform {other}"),
        }
    }
    let on_gke =
        |values| render_with(bed, &values, &["--kube-version=v1.34.1-gke.1000"]).map(|objects| quota(&objects));
    assert!(quota(&plain).is_null() && on_gke(json!({}))?.is_object());
    assert!(on_gke(json!({"priorityQuota": {"create": false}}))?.is_null());
    Ok(())
}

fn a_cards_file_arrives_byte_for_byte_in_any_encoding(bed: &Testbed) -> Result<()> {
    let mounted = |values: Value, flags: &[&str]| {
        let objects = render_with(bed, &values, flags)?;
        let name = objects.volume("agent", "cards")["configMap"]["name"].as_str().context("nothing is mounted")?;
        let config_map = objects.find("ConfigMap", name);
        anyhow::Ok(match config_map["binaryData"]["cards.yaml"].as_str() {
            Some(encoded) => BASE64_STANDARD.decode(encoded)?,
            None => config_map["data"]["cards.yaml"].as_str().context("the ConfigMap has no file")?.into(),
        })
    };
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(unit));
    let ascii = "# <no value> {{ . }} \"\\\t\r\n---\nversion: 1\n";
    let other = "\u{feff}# é \u{85}\u{7f}\u{2028}🚀\nversion: 1\n";
    let marked = format!("\u{feff}{ascii}");
    for (file, survives_reuse) in [
        (ascii.into(), true),
        (other.into(), true),
        (utf16(&marked, u16::to_le_bytes), true),
        (utf16(&marked, u16::to_be_bytes), true),
        (utf16(other, u16::to_le_bytes), false),
    ] {
        let given = format!("--set-file=agent.cards={}", bed.sandbox.write("cards.yaml", &file)?);
        assert_eq!(mounted(json!({}), &[&given])?, file);
        if str::from_utf8(&file).is_ok() {
            continue;
        }
        // As Helm stores the value for the next upgrade.
        let stored = String::from_utf8_lossy(&file).into_owned();
        let reused =
            mounted(json!({}), &[&format!("--set-file=agent.cards={}", bed.sandbox.write("cards.yaml", stored)?)]);
        match survives_reuse {
            true => assert_eq!(reused?, file),
            false => fails_with(reused, &["give it again with --set-file"])?,
        }
    }
    Ok(())
}

fn registries_and_alveo_resets_reach_their_daemons(bed: &Testbed) -> Result<()> {
    let programs = json!({"hostPath": {"path": "/etc/providers"}});
    let registries = json!({
        "caConfigMap": "our-ca",
        "mirrors": [{"from": "a.test", "to": "http://b.test:5000/a"}, {"from": "a.test/x", "to": "c.test"}],
        "credentialProviders": {"configMap": "providers", "programs": programs, "namespaces": ["*", "lab"]},
    });
    let alveo = |enabled, resets| json!({"alveo": {"enabled": enabled, "resetBetweenTenants": resets}});
    let plain = render(bed, json!({"agent": alveo(true, false)}))?;
    let objects = render(bed, json!({"registries": registries, "agent": alveo(true, true)}))?;
    objects.check_beyond(bed, &plain)?;

    let controller = objects.container("controller");
    let mounted = |volume| named(&controller["volumeMounts"], volume)["mountPath"].as_str().unwrap_or("nowhere");
    let added =
        each(&controller["args"]).filter(|flag| !plain.has_flag("controller", flag.as_str().unwrap_or_default()));
    let expected = json!([
        format!("--registry-ca-file={}/ca.crt", mounted("registry-ca")),
        "--registry-mirror=a.test=http://b.test:5000/a",
        "--registry-mirror=a.test/x=c.test",
        format!("--credential-provider-config={}/config.yaml", mounted("provider-config")),
        format!("--credential-provider-bin-dir={}", mounted("provider-programs")),
        "--credential-provider-namespace=*",
        "--credential-provider-namespace=lab",
    ]);
    assert_eq!(json!(Vec::from_iter(added)), expected);
    let help = run("gatefold-controller", &["--help"])?;
    for (flag, _) in each(&expected).filter_map(|flag| flag.as_str()?.split_once('=')) {
        assert!(help.contains(&format!("{flag} ")), "the controller has no {flag}");
    }
    assert_eq!(objects.volume("controller", "registry-ca")["configMap"]["name"], "our-ca");
    assert_eq!(objects.volume("controller", "provider-config")["configMap"]["name"], "providers");
    assert_eq!(objects.volume("controller", "provider-programs")["hostPath"], programs["hostPath"]);

    let variable = "GATEFOLD_ALVEO_RESET_BETWEEN_TENANTS";
    assert!(run("gatefold-agent", &["--help"])?.contains(variable));
    let without_alveo = render(bed, json!({"agent": alveo(false, true)}))?;
    for (objects, resets) in [(&objects, true), (&plain, false), (&without_alveo, false)] {
        let agent = objects.container("agent");
        assert_eq!(named(&agent["env"], variable)["value"] == "true", resets);
        assert_eq!(agent["securityContext"]["privileged"] == true, resets);
        assert_eq!(named(&agent["volumeMounts"], "sys")["readOnly"], !resets);
        assert!(objects.has_flag("agent", "--between-tenants=driver"));
    }
    Ok(())
}

fn default_values() -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(checkout("deploy/chart/values.yaml"))?)?)
}

/// Values that name only the defaults for which `change` has another value.
fn changed(defaults: &Value, change: &impl Fn(&Value) -> Option<Value>) -> Option<Value> {
    change(defaults).or_else(|| {
        let fields = defaults.as_object()?.iter().filter_map(|(key, value)| Some((key, changed(value, change)?)));
        Some(Value::from_iter(fields)).filter(|fields| *fields != json!({}))
    })
}

fn with_every_switch_on(defaults: &Value) -> Value {
    changed(defaults, &|value| (*value == false).then_some(json!(true))).unwrap_or_default()
}

/// A key with nothing after it is a null, with which Helm removes the chart's default.
fn a_value_that_is_left_empty_is_taken_as_empty_or_named(bed: &Testbed) -> Result<()> {
    let defaults = default_values()?;
    let is_empty = |value: &Value| [json!({}), json!([]), json!("")].contains(value);
    let nulls = changed(&defaults, &|value| is_empty(value).then_some(Value::Null)).unwrap_or_default();
    let (switches, nulls) = (with_every_switch_on(&defaults), bed.sandbox.write("nulls.json", nulls.to_string())?);
    assert_eq!(render_with(bed, &switches, &["--values", &nulls])?, render(bed, switches)?);

    ["mode", "agent", "log.format", "agent.hostRoot", "agent.alveo.enabled"].into_iter().try_for_each(|path| {
        let missing = format!("missing property '{}'", path.rsplit('.').next().unwrap_or_default());
        fails_with(render_with(bed, &json!({}), &[&format!("--set={path}=null")]).map(drop), &[&missing])
    })
}

fn the_notes_name_values_that_have_no_effect(bed: &Testbed) -> Result<()> {
    let chart = checkout("deploy/chart").display().to_string();
    for (values, warns) in [
        ("faults.autoRecoverTries=2", true),
        ("faults.autoRecoverTries=2,mode=region", false),
        ("dra.podApi=dra", true),
        ("dra.nodeApi=dra", true),
        ("dra.nodeApi=dra,dra.enabled=true", false),
    ] {
        let install = ["install", "notes", &chart, "--dry-run=client", "--set=crds.install=false", "--set", values];
        assert_eq!(bed.kube.helm(&install)?.contains("has no effect"), warns, "{values}");
    }
    Ok(())
}

/// With `--reuse-values`, Helm renders the new templates with the old chart's defaults.
fn the_last_releases_values_give_what_the_defaults_give(bed: &Testbed) -> Result<()> {
    let chart = copy_chart(bed, "reused")?;
    fs::copy(checkout("tests/released/values.yaml"), format!("{chart}/values.yaml"))?;
    let mut most = with_every_switch_on(&default_values()?);
    (most["mode"], most["agent"]["cards"]) = (json!("region"), json!("version: 1\n"));
    for values in [json!({}), most] {
        let (reused, fresh) =
            (helm_template(bed, &chart, &values, &["--set=crds.install=false"])?, render(bed, values)?);
        assert_eq!(reused.0.len(), fresh.0.len());
        reused.0.iter().zip(&fresh.0).for_each(|(reused, fresh)| assert_eq!(reused, fresh));
    }
    Ok(())
}

fn values_that_could_not_work_are_refused(bed: &Testbed) -> Result<()> {
    [
        (json!({"enabled": false}), "condition: gatefold.enabled"),
        (json!({"agent": {"podLabels": {"app.kubernetes.io/component": "x"}}}), "app.kubernetes.io/component"),
        (json!({"agent": {"image": {"digest": "abc"}}}), "/agent/image/digest"),
        (json!({"agent": {"image": {"repository": "fpga/agent:1"}}}), "/agent/image/repository"),
        (json!({"agent": {"updateStrategy": {"rollingUpdate": {"maxSurge": "10%"}}}}), "may not surge"),
        (json!({"agent": {"securityContext": {"privileged": true}}}), "agent.privileged"),
        (json!({"agent": {"podSecurityContext": {"runAsNonRoot": true}}}), "the agent runs as root"),
        (json!({"agent": {"xclbinLabel": "container_file_t"}}), "/agent/xclbinLabel"),
        (json!({"webhook": {"port": 8080}}), "must differ"),
        (json!({"webhook": {"port": 443}}), "/webhook/port"),
        (json!({"registries": {"mirrors": [{"from": "a.test"}]}}), "/registries/mirrors"),
        (json!({"registries": {"credentialProviders": {"configMap": "a"}}}), "needs namespaces and programs"),
    ]
    .into_iter()
    .try_for_each(|(values, cause)| fails_with(render(bed, values).map(drop), &[cause]))
}
