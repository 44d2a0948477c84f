//! The manual's examples and its list of metrics, against the real things. Listed in the suite `statuses`.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Testbed, checkout, net, reader::blocks, rendered_chart::UNADMITTED_LABEL, wait::eventually};

/// The testbed does not have these programs' kinds.
const FOREIGN_GROUPS: [&str; 2] = ["cert-manager.io/", "kustomize.config.k8s.io/"];

pub fn the_manuals_objects_and_chart_values_are_valid(bed: &Testbed) -> Result<()> {
    // Nothing is stored, so no pod would find its mapping.
    bed.kube.run(&["label", "namespace", &bed.kube.namespace, &format!("{UNADMITTED_LABEL}=true")])?;
    let defaults: Value = serde_saphyr::from_str(&fs::read_to_string(checkout("deploy/chart/values.yaml"))?)?;
    let (mut objects, mut values) = (0, 0);
    for page in fs::read_dir(checkout("docs"))?.flatten().map(|file| file.path()) {
        let (name, text) = (page.display().to_string(), fs::read_to_string(&page)?);
        let mut whole = String::new();
        for block in blocks(&text, "yaml") {
            for mut example in serde_saphyr::from_multiple::<Value>(block).context(name.clone())? {
                let is_value = |key: &String| defaults.get(key).is_some();
                if example.as_object().is_some_and(|keys| keys.keys().all(is_value)) {
                    let file = bed.sandbox.write("example-values.yaml", block)?;
                    let chart = checkout("deploy/chart").display().to_string();
                    bed.kube.helm(&["template", "gatefold", &chart, "--values", &file]).context(name.clone())?;
                    values += 1;
                } else if example["apiVersion"]
                    .as_str()
                    .is_some_and(|it| !FOREIGN_GROUPS.iter().any(|group| it.starts_with(group)))
                {
                    example["metadata"]["namespace"] = bed.kube.namespace.clone().into();
                    whole += &example.to_string();
                    objects += 1;
                }
            }
        }
        if !whole.is_empty() {
            let create = ["create", "--dry-run=server", "--validate=strict", "--filename=-"];
            eventually(&format!("the examples of {name} to be taken"), || bed.kube.run_with_input(&create, &whole))?;
        }
    }
    ensure!(objects > 20 && values > 3, "only {objects} objects and {values} sets of values were found");
    Ok(())
}

pub fn the_manual_lists_every_metric(bed: &Testbed) -> Result<()> {
    let (gatefold, agent) = (bed.gatefold()?, bed.start_agent("region")?);
    let manual = fs::read_to_string(checkout("docs/monitoring.md"))?;
    for address in [gatefold.controllers.replicas[0].health, gatefold.webhooks.replicas[0].health, agent.health] {
        let page = eventually("the metrics", || net::get(address, "/metrics"))?;
        let names =
            Vec::from_iter(page.lines().filter_map(|line| line.strip_prefix("# TYPE gatefold_")?.split(' ').next()));
        let missing = Vec::from_iter(names.iter().filter(|name| !manual.contains(&format!("`{name}`"))));
        ensure!(!names.is_empty() && missing.is_empty(), "docs/monitoring.md lacks {missing:?}");
    }
    Ok(())
}
