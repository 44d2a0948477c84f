use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Testbed, checkout, ids::NLB3, net, wait::eventually};

/// The chart's PodMonitor adds these.
const TARGET_LABELS: [&str; 2] = ["node", "pod"];

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The labels that a query groups or selects by, or that its legend shows.
fn labels<'a>(query: &'a str, legend: &'a str) -> BTreeSet<&'a str> {
    let between = |text: &'a str, open: &'static str, close: char| {
        text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
    };
    let selected = between(query, "{", '}').flat_map(|list| list.split(',').filter_map(|pair| words(pair).next()));
    between(query, "by (", ')').chain(between(legend, "{{", '}')).flat_map(words).chain(selected).collect()
}

pub fn every_metric_and_label_in_the_dashboard_is_exported(bed: &Testbed) -> Result<()> {
    bed.plug::<1>()?;
    let (agent, gatefold) = (bed.start_agent("region")?, bed.gatefold()?);
    bed.map_orchestrated("nlb3", NLB3)?;
    bed.run_pod("user", "nlb3")?;

    let dashboard: Value = serde_json::from_slice(&fs::read(checkout("deploy/grafana/gatefold.json"))?)?;
    let panels = dashboard["panels"].as_array().context("there are no panels")?;
    let targets: Vec<_> = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten().collect();
    assert!(targets.len() >= panels.len());
    let daemons = [agent.health, gatefold.controllers.replicas[0].health, gatefold.webhooks.replicas[0].health];
    eventually("every query to have samples", || {
        let exported = daemons.iter().map(|address| net::get(*address, "/metrics")).collect::<Result<String>>()?;
        for target in &targets {
            let [query, legend] = ["expr", "legendFormat"].map(|field| target[field].as_str().unwrap_or_default());
            let metrics: Vec<_> = words(query).filter(|word| word.starts_with("gatefold_")).collect();
            ensure!(!metrics.is_empty(), "{query} names no metric");
            let wanted: Vec<_> =
                labels(query, legend).into_iter().filter(|label| !TARGET_LABELS.contains(label)).collect();
            for metric in metrics {
                let has_labels = |line: &str| {
                    wanted
                        .iter()
                        .all(|label| ['{', ','].iter().any(|before| line.contains(&format!("{before}{label}=\""))))
                };
                let mut samples = exported.lines().filter(|line| line.split(['{', ' ']).next() == Some(metric));
                ensure!(samples.any(has_labels), "no daemon exports {metric} with the labels {wanted:?}");
            }
        }
        Ok(())
    })
}
