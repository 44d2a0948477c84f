//! A pod as a Deployment makes it, and its review as the API server sends it.

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use gatefold_testbed::ids::{NLB3, REGION_RESOURCE};
use serde_json::{Map, Value, json};

/// nlb3 in mode `region`. Intel's collection of mappings has it under this name, so a peer can know it.
pub const FUNCTION: &str = "arria10.dcp1.2-nlb3-orchestrated";

/// `workers` containers that each ask for the function, and one that does not.
pub fn pod(function: Option<&str>, workers: usize) -> Value {
    let container = |name: &str, resources: Value| {
        json!({
            "name": name,
            "image": format!("registry.example/video/{name}:3.11.0"),
            "imagePullPolicy": "IfNotPresent",
            "resources": {"limits": resources, "requests": resources},
            "terminationMessagePath": "/dev/termination-log",
            "terminationMessagePolicy": "File",
            "volumeMounts": [{"name": "scratch", "mountPath": "/var/cache/transcoder"}],
        })
    };
    let worker = |n| {
        let mut resources = json!({"cpu": "4", "memory": "8Gi"});
        if let Some(function) = function {
            resources[format!("fpga.intel.com/{function}")] = "1".into();
        }
        let mut worker = container(&format!("encoder-{n}"), resources);
        worker["args"] = json!(["--listen=:7000", "--preset=fast"]);
        worker["env"] =
            (0..12).map(|n| json!({"name": format!("TUNING_{n}"), "value": format!("level-{n}")})).collect();
        worker["ports"] = json!([{"name": "frames", "containerPort": 7000, "protocol": "TCP"}]);
        worker["livenessProbe"] = json!({
            "httpGet": {"path": "/live", "port": 7000, "scheme": "HTTP"},
            "failureThreshold": 3, "periodSeconds": 10, "successThreshold": 1, "timeoutSeconds": 1,
        });
        worker
    };
    let exporter = container("exporter", json!({"cpu": "50m", "memory": "32Mi"}));
    let tolerations = ["not-ready", "unreachable"].map(|state| {
        let key = format!("node.kubernetes.io/{state}");
        json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300})
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"generateName": "transcoder-5f6b7d9c4-", "labels": {"app": "transcoder", "tier": "batch"}},
        "spec": {
            "containers": Vec::from_iter((0..workers).map(worker).chain([exporter])),
            "dnsPolicy": "ClusterFirst",
            "enableServiceLinks": true,
            "restartPolicy": "Always",
            "schedulerName": "default-scheduler",
            "securityContext": {},
            "serviceAccountName": "default",
            "terminationGracePeriodSeconds": 30,
            "tolerations": tolerations,
            "volumes": [{"name": "scratch", "emptyDir": {}}],
        },
    })
}

/// With one worker it is 5 KB.
pub fn review(namespace: &str, function: &str, workers: usize) -> Bytes {
    let mut pod = pod(Some(function), workers);
    pod["metadata"]["managedFields"] = json!([{
        "apiVersion": "v1",
        "manager": "kube-controller-manager",
        "operation": "Update",
        "time": "2026-01-01T00:00:00Z",
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": field_set(&pod["metadata"]), "f:spec": field_set(&pod["spec"])},
    }]);
    pod["metadata"]["namespace"] = namespace.into();
    let (kind, resource) = (
        json!({"group": "", "version": "v1", "kind": "Pod"}),
        json!({"group": "", "version": "v1", "resource": "pods"}),
    );
    let request = json!({
        "uid": "9b2f61de-40c7-4d0b-8a53-6e1c2f7d90a4",
        "kind": kind,
        "requestKind": kind,
        "resource": resource,
        "requestResource": resource,
        "namespace": namespace,
        "operation": "CREATE",
        "userInfo": {"username": "system:serviceaccount:kube-system:replicaset-controller"},
        "object": pod,
        "oldObject": null,
        "dryRun": false,
        "options": {"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions"},
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}).to_string().into()
}

/// The fields of a value, in the notation of `managedFields`.
fn field_set(value: &Value) -> Value {
    let mut set: Map<_, _> = match value {
        Value::Object(fields) => fields.iter().map(|(name, value)| (format!("f:{name}"), field_set(value))).collect(),
        Value::Array(items) => (items.iter())
            .filter_map(|item| Some((format!("k:{}", json!({"name": item.get("name")?})), field_set(item))))
            .collect(),
        _ => Map::new(),
    };
    if !set.is_empty() {
        set.insert(".".to_owned(), json!({}));
    }
    set.into()
}

/// So that no webhook is timed at doing less than translating the pod.
pub fn check_translation(answer: &[u8]) -> Result<()> {
    let answer: Value = serde_json::from_slice(answer)?;
    let patch = answer["response"]["patch"].as_str().with_context(|| format!("no patch in {answer}"))?;
    let patch = String::from_utf8(BASE64_STANDARD.decode(patch)?)?;
    ensure!(patch.contains(&REGION_RESOURCE.replace('/', "~1")) && patch.contains(NLB3), "a wrong patch: {patch}");
    Ok(())
}
