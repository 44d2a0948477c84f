//! Holds the manual's page on uninstalling to the code. Listed in the suite `pools`.

use std::{collections::BTreeSet, fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::applications::fixtures::Fleet;
use crate::{Testbed, checkout, cluster::NODE, process, reader::blocks};

const PAGE: &str = "docs/uninstall.md";
/// How those names in Gatefold's domain begin that are no key of any object: resources, the API and CDI's kind.
const NOT_KEYS: [&str; 3] = ["cards.gatefold.dev/", "gatefold.dev/v1", "gatefold.dev/fpga"];

/// Collects the constants in Gatefold's domain from the sources below `folder`, without their inline tests.
fn collect_keys(folder: &Path, keys: &mut BTreeSet<String>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            collect_keys(&path, keys)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path)?;
            let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
            let values = product.split(": &str =").skip(1).filter_map(|rest| rest.trim_start().strip_prefix('"'));
            let names = values.filter_map(|value| value.split(['"', '=', ' ']).next());
            let ours = names.filter(|name| name.contains("gatefold.dev/") || name.contains("gatefold.dev-"));
            keys.extend(ours.filter(|name| !NOT_KEYS.iter().any(|start| name.starts_with(start))).map(str::to_owned));
        }
    }
    Ok(())
}

pub fn the_manual_names_every_key_and_folder_that_gatefold_uses(_: &Testbed) -> Result<()> {
    let page = fs::read_to_string(checkout(PAGE))?;
    let mut names = BTreeSet::new();
    for folder in ["agent/src", "cli/src", "controller/src", "webhook/src", "libs"] {
        collect_keys(&checkout(folder), &mut names)?;
    }
    let values = fs::read_to_string(checkout("deploy/chart/values.yaml"))?;
    let folders = values.lines().filter_map(|line| line.split_once("Dir: ")?.1.split_whitespace().next());
    names.extend(folders.filter(|folder| folder.starts_with('/')).map(str::to_owned));
    for known in ["gatefold.dev/mode", "shell.gatefold.dev/", "/var/lib/gatefold"] {
        ensure!(names.contains(known), "the search no longer finds {known}");
    }

    // A prefix or a folder goes on with a placeholder or a file.
    let is_named = |name: &String| ["`", "<", "*", "/"].iter().any(|end| page.contains(&format!("{name}{end}")));
    let unnamed = Vec::from_iter(names.into_iter().filter(|name| !is_named(name)));
    ensure!(unnamed.is_empty(), "{PAGE} does not say what becomes of {unnamed:?}");
    Ok(())
}

pub fn the_manuals_commands_clear_the_nodes_of_gatefolds_keys_and_no_other(bed: &Testbed) -> Result<()> {
    let (fleet, node) = (Fleet(&bed.kube), format!("node/{NODE}"));
    bed.plug::<1>()?;
    let agent = bed.start_agent("region")?;
    fleet.pool("p", json!({"nodes": [NODE]}))?;
    fleet.node("left", json!({"notgatefold.dev/own": "1"}))?;
    fleet.wait_for_member(NODE, Some("p"))?;
    bed.kube.wait_for_field(&node, "/metadata/labels/gatefold.dev~1card-count", "1")?;
    bed.gatefold()?.controllers.kill_all()?;
    agent.kill()?;
    bed.kube.run(&["label", "node/left", "free.gatefold.dev/x=blank"])?;

    let page = fs::read_to_string(checkout(PAGE))?;
    let section = page.split_once("## Nodes' labels").context("the section is gone")?.1;
    let script = blocks(section, "sh").next().context("no commands")?;
    let mut shell = process::command("sh")?;
    shell.args(["-e", "-c", script]).env("KUBECONFIG", &bed.kube.kubeconfig).env("HOME", bed.sandbox.path("home"));
    // The second run finds nothing left, which must be no error.
    process::output(&mut shell, "")?;
    process::output(&mut shell, "")?;

    let mut keys = Vec::new();
    for node in bed.kube.list("node")? {
        let maps = ["labels", "annotations"].map(|field| node["metadata"][field].as_object());
        keys.extend(maps.into_iter().flatten().flat_map(|map| map.keys().cloned()));
    }
    keys.retain(|key| key.contains("gatefold.dev"));
    assert_eq!(keys, ["notgatefold.dev/own"]);
    Ok(())
}
