//! What docs/pods.md says that a pod needs, on a real API server and runtime. The suite `devices` runs these.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Testbed, checkout,
    expect::mentions,
    ids::{NLB0, NLB0_RESOURCE},
    manifest::{Container, Pod},
    reader::blocks,
    wait::eventually,
};

/// From the most lenient.
const LEVELS: [&str; 3] = ["privileged", "baseline", "restricted"];
const CAP_IPC_LOCK: u64 = 1 << 14;

pub fn each_example_is_translated_and_admitted_up_to_the_level_that_it_names(bed: &Testbed) -> Result<()> {
    let page = fs::read_to_string(checkout("docs/pods.md"))?;
    let examples = Vec::from_iter(blocks(&page, "yaml"));
    assert_eq!(examples.len(), 4);
    for (rank, level) in LEVELS.into_iter().enumerate() {
        let kube = bed.namespace(level)?;
        kube.run(&["label", "namespace", &kube.namespace, &format!("pod-security.kubernetes.io/enforce={level}")])?;
        for example in &examples {
            let named = LEVELS.iter().position(|level| example.starts_with(&format!("# Pod Security: {level}\n")));
            let (mapping, pod) = example.split_once("---\n").context("an example is a mapping and a pod")?;
            kube.run_with_input(&["apply", "--validate=strict", "--filename=-"], mapping)?;
            let create = ["create", "--dry-run=server", "--validate=strict", "--output=json", "--filename=-"];
            if rank > named.context("an example names no level")? {
                // The API server learns of the namespace's label a moment after it is set.
                eventually("Pod Security to refuse the pod", || {
                    let refusal = kube.run_with_input(&create, pod).err().context("it was admitted")?;
                    mentions(&format!("{refusal:#}"), &[&format!("violates PodSecurity \"{level}")])
                })?;
                continue;
            }
            let admitted: Value = serde_json::from_str(&kube.run_with_input(&create, pod)?)?;
            let limits = admitted["spec"]["containers"][0]["resources"]["limits"].as_object().context("no limits")?;
            let devices = Vec::from_iter(limits.keys().filter(|name| name.contains('/')));
            ensure!(matches!(devices[..], [name] if !name.starts_with("gatefold.dev/")), "not translated: {limits:?}");
        }
    }
    Ok(())
}

pub fn only_root_gets_ipc_lock_and_a_node_that_is_roots(bed: &Testbed) -> Result<()> {
    let cards = bed.plug::<2>()?;
    for card in &cards {
        // The runtime takes the node from the sandbox's own `/dev`.
        let node = Path::new("/").join(card.port_node(0)?.strip_prefix(bed.cards()?.root())?);
        fs::set_permissions(node, Permissions::from_mode(0o600))?;
    }
    bed.start_agent("af")?;
    bed.map_preprogrammed("nlb0", NLB0)?;
    bed.wait_for_offer(NLB0_RESOURCE, 2)?;
    let container = |name, user: u32| {
        let context = json!({"runAsUser": user, "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]}});
        Container::new(name).limit("nlb0", 1).with("securityContext", context)
    };
    let pod = Pod::new("user").container(container("root", 0)).container(container("other", 1000));
    bed.kube.start(&pod.with("securityContext", json!({"fsGroup": 1000})))?;

    for (name, capabilities) in [("root", CAP_IPC_LOCK), ("other", 0)] {
        let effective = bed.kube.exec("user", name, "awk '/CapEff/ { print $2 }' /proc/1/status")?;
        assert_eq!(u64::from_str_radix(&effective, 16)?, capabilities, "{name}");
        assert_eq!(
            bed.kube.exec("user", name, "find /dev -name 'dfl-port.*' -exec stat -c '%u:%g %a' {} +")?,
            "0:0 600"
        );
    }
    Ok(())
}
