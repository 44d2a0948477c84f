//! Tests that need the chart, and so are listed in the suite `install`.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{doctor::finds, fpga};
use crate::{
    Testbed,
    chart::{Admissions, Release},
    checkout,
    cluster::NODE,
    expect::mentions,
    manifest::Pod,
    process,
    reader::{Reader, blocks},
    simulator::Board,
    wait::eventually,
};

/// Runs the page's `sh` blocks as one script, in the test's namespace, and returns what they print.
fn run_page(bed: &Testbed, page: &str) -> Result<String> {
    let text = fs::read_to_string(checkout(page))?;
    let commands: String = blocks(&text, "sh").collect();
    let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{commands}");

    let mut command = Reader::new(bed)?.command("timeout")?;
    command.args(["120", "bash", "-exuo", "pipefail", "-c", &script]);
    process::output(&mut command, "").with_context(|| format!("the commands of {page}"))
}

pub fn the_commands_of_the_troubleshooting_and_grpcurl_pages_run(bed: &Testbed) -> Result<()> {
    Release::installed(bed, &json!({}))?;
    let [card] = bed.plug()?;
    Admissions::prepare(bed)?;
    bed.kube.start(&Pod::requesting("my-pod", "nlb0"))?;
    bed.kube.run(&["create", "deployment", "encoder", "--image=none", "--replicas=0"])?;
    bed.wait_for_device(&card, "allocated", true)?;

    let printed = run_page(bed, "docs/troubleshooting.md")?;
    mentions(&printed, &["pod/my-pod is not stuck", "ok       agents", &format!("of {NODE} uncordoned")])?;
    let printed = run_page(bed, "docs/grpcurl.md")?;
    mentions(&printed, &["\"SERVING\"", "rpc Watch", "\"name\": \"nlb0\"", &card.address])
}

pub fn doctor_passes_a_healthy_install_and_finds_its_daemons_cut_off(bed: &Testbed) -> Result<()> {
    let release = Release::installed(bed, &json!({}))?;
    bed.plug::<1>()?;
    eventually("every check to pass", || {
        let reply = fpga(&bed.kube, "doctor")?;
        let all_pass = reply.stdout.lines().filter(|line| line.starts_with("ok ")).count() == 10;
        ensure!(reply.code == Some(0) && all_pass, "{reply:?}");
        Ok(())
    })?;
    bed.cards()?.plug_board(Board::alveo("0000:81:00.1", "u55c"))?;
    finds(bed, "", "agents", "warning", &["has Alveo cards", "agent.alveo.enabled"])?;
    release.scale("controller", 0)?;
    finds(bed, "", "replicas", "fault", &["no controller runs", "gatefold-webhook-", "reaches no controller"])?;
    finds(bed, "", "agents", "fault", &[&format!("on {NODE} reaches no controller")])?;
    release.system.delete("secret/gatefold-webhook-tls")?;
    finds(bed, "", "certificates", "fault", &["gatefold-webhook-tls holds no certificate"])?;
    release.upgrade(&json!({}), &["--force-conflicts"])
}
