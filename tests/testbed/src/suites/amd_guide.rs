//! The migration guide's own commands for the move from AMD's device plugin.

use std::fs;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::dra::fixtures::is_undisturbed;
use crate::{
    Testbed,
    chart::{Release, VERSION, name_images},
    checkout,
    cluster::{Level, NODE},
    expect::mentions,
    manifest::{Container, MAIN, Pod},
    reader::{Reader, blocks},
    runner::Suite,
    simulator::Board,
    testbed::Setup,
    tests,
    wait::{eventually, eventually_eq},
};

pub const SUITE: Suite = Suite {
    name: "amd_guide",
    setup: Setup { level: Level::NodeWithServices, cards: true, gatefold: None },
    tests: tests![the_guides_commands_move_a_node_under_a_running_pod],
};

const SHELL: &str = "xilinx_u55c_gen3x16_xdma_base_3";
/// What the guide's values rename that shell's cards to.
const RESOURCE: &str = "amd.com/u55c";
const AMDS_DAEMON_SET: &str = "device-plugin-daemonset";
/// Comments that tell the reader to wait for something, and to look at something.
const WAIT: &str = "# and wait for AMD's pod to go";
const LOOK: &str = "# each running pod is shown";

fn the_guides_commands_move_a_node_under_a_running_pod(bed: &Testbed) -> Result<()> {
    let page = fs::read_to_string(checkout("docs/migration.md"))?;
    let (_, guide) = page.split_once("## From AMD's device plugin").context("the guide has no such section")?;
    let values = blocks(guide, "yaml").next().context("the guide has no values")?;
    let [install, move_node, clear_up] = blocks(guide, "sh").collect::<Vec<_>>()[..] else {
        bail!("the guide has other steps than this test knows");
    };
    mentions(move_node, &[WAIT, LOOK])?;

    bed.cards()?.plug_board(Board::alveo("0000:81:00.1", SHELL))?;
    let release = as_if_amds_plugin_had_started(bed, "kept", &serde_saphyr::from_str(values)?)?;
    bed.cards()?.plug_board(Board::alveo("0000:82:00.1", SHELL))?;
    name_images("registry.example.com", VERSION)?;
    let reader = Reader::new(bed)?;
    reader.save("alveo.yaml", values)?;

    let amds_pods = || Ok(bed.kube.in_namespace("kube-system").list("pod")?.len());
    reader.run(install).map_err(|error| release.explain(error))?;
    reader.run(&format!("kubectl --namespace kube-system rollout status daemonset/{AMDS_DAEMON_SET}"))?;
    assert_eq!((amds_pods()?, release.replicas("agent")?.len()), (1, 0));

    for line in move_node.replace("NODE", NODE).lines() {
        if line.contains(LOOK) {
            eventually(line, || mentions(&reader.run(line)?, &[&format!("{}/kept", bed.kube.namespace)]))?;
        } else {
            reader.run(line).map_err(|error| release.explain(error))?;
        }
        if line.contains(WAIT) {
            eventually_eq("AMD's pod to go", 0, amds_pods)?;
        }
    }

    reader.run(clear_up).map_err(|error| release.explain(error))?;
    release.wait_until_settled()?;
    bed.kube.start(&Pod::requesting("new", RESOURCE))?;
    for (pod, address) in [("kept", "0000:81:00.1"), ("new", "0000:82:00.1")] {
        assert_eq!(bed.kube.exec(pod, MAIN, "echo $FPGA_PCI_ADDRESSES")?, address);
    }
    is_undisturbed(bed, "kept")
}

/// An install of which nothing is left starts the pod: kubelet gets the same name and IDs from both plugins. A DaemonSet
/// that does nothing then stands for AMD's.
fn as_if_amds_plugin_had_started<'a>(bed: &'a Testbed, pod: &str, values: &Value) -> Result<Release<'a>> {
    let mut values = values.clone();
    values["agent"]["stateDir"] = bed.sandbox.path("forgotten").into();
    Release::installed(bed, &values)?;
    bed.kube.start(&Pod::requesting(pod, RESOURCE))?;
    let release = Release::absent(bed)?;

    let Pod(template) = Pod::new("amd").container(Container::new(MAIN));
    bed.kube.in_namespace("kube-system").apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": AMDS_DAEMON_SET},
        "spec": {
            "selector": {"matchLabels": template["metadata"]["labels"]},
            "template": {"metadata": template["metadata"], "spec": template["spec"]},
        },
    }))?;
    Ok(release)
}
