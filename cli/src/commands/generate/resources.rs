//! What other systems must be told about a name. No card need be present.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow, bail, ensure};
use gatefold_crds::POOL_LABEL;
use gatefold_model::{
    mapping::Target,
    mode::MODE_LABEL,
    resource::{self, Meaning, Vocabulary},
};
use serde_json::{Value, json};

use crate::{
    cluster::{Connection, object_name},
    commands::translate::Mappings,
    manifest::Manifest,
    output::{self, ObjectOutput},
};

const AUTOSCALER_TAG: &str = "k8s.io/cluster-autoscaler/node-template";

#[derive(clap::Args)]
struct Source {
    /// Take the mappings from this file, and not from the cluster. Repeatable
    #[arg(long, value_name = "FILE")]
    mappings: Vec<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

impl Source {
    fn targets<'a>(&self, wanted: impl Iterator<Item = &'a str>) -> Result<Vec<Arc<Target>>> {
        let (namespace, names) = if self.mappings.is_empty() {
            let cluster = self.connection.open()?;
            (cluster.namespace.clone(), cluster.library(Some(&cluster.namespace))?.resolve())
        } else {
            let (mut files, namespace) =
                (Mappings::default(), self.connection.namespace.as_deref().unwrap_or("default"));
            self.mappings.iter().try_for_each(|path| files.add(&Manifest::read(path)?))?;
            files.warnings.iter().for_each(output::warn);
            (namespace.to_owned(), files.names(namespace)?)
        };
        let known = names.of(&namespace);
        let target = |written: &str| {
            let name =
                if let Some(Meaning::Mapping(name)) = Vocabulary::default().meaning(written) { name } else { written };
            let Some(found) = known.iter().find(|known| known.name == name) else {
                let nearest = names.table.namespace(&namespace).nearest(name, 5).into_iter().map(str::to_owned);
                bail!(
                    "namespace {namespace} has no mapping {name}. The nearest names: {}",
                    crate::listing::joined(nearest)
                );
            };
            found.target.clone().cloned().map_err(|problem| anyhow!("{name} is not usable: {problem}"))
        };
        wanted.map(target).collect()
    }
}

/// Print the key under which a ResourceQuota limits a name
#[derive(clap::Args)]
#[command(after_help = "\
Names that resolve to one resource share a key, as all the functions of an interface do in mode region.

Examples:
  kubectl fpga generate quota-key nlb3 -n team-a
  kubectl fpga generate quota-key nlb0 nlb3 --mappings mappings.yaml")]
pub struct QuotaKey {
    /// Mappings. Each gives a line
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    source: Source,
}

impl QuotaKey {
    pub fn run(self) -> Result<()> {
        let targets = self.source.targets(self.names.iter().map(String::as_str))?;
        output::write(String::from_iter(targets.iter().map(|target| resource::quota_key(&target.resource()) + "\n")))
    }
}

/// Print the labels and resources that tell an autoscaler what a new node will offer
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl fpga generate node-template nlb3=2 --pool video
  kubectl fpga generate node-template nlb0 --mappings mappings.yaml -o json")]
pub struct NodeTemplate {
    /// A mapping, and how many devices of one node serve it [default count: 1]
    #[arg(value_name = "NAME[=COUNT]", required = true, value_parser = offer)]
    offers: Vec<(String, u32)>,
    /// The FpgaPool that such nodes join
    #[arg(long, value_parser = object_name)]
    pool: Option<String>,
    #[command(flatten)]
    output: ObjectOutput,
    #[command(flatten)]
    source: Source,
}

fn offer(text: &str) -> Result<(String, u32), &'static str> {
    let (name, count) = text.split_once('=').unwrap_or((text, "1"));
    Ok((name.to_owned(), count.parse().ok().filter(|count| *count > 0).ok_or("the count must be 1 or more")?))
}

impl NodeTemplate {
    pub fn run(self) -> Result<()> {
        let targets = self.source.targets(self.offers.iter().map(|(name, _)| name.as_str()))?;
        self.output.print(&[self.template(&targets)?])
    }

    fn template(&self, targets: &[Arc<Target>]) -> Result<Value> {
        let mut labels = BTreeMap::from_iter(self.pool.clone().map(|pool| (POOL_LABEL.to_owned(), pool)));
        let mut resources = BTreeMap::new();
        for ((name, count), target) in self.offers.iter().zip(targets) {
            if let Some(mode) = target.mode() {
                let other = labels.entry(MODE_LABEL.to_owned()).or_insert_with(|| mode.to_string());
                ensure!(
                    other == mode.as_str(),
                    "{name} needs mode {mode}, another name {other}, and no node serves two"
                );
            }
            let other = resources.entry(target.resource()).or_insert_with(|| count.to_string());
            ensure!(
                *other == count.to_string(),
                "{name} shares its devices with another name, so their counts must agree"
            );
        }
        let mut tags = BTreeMap::new();
        for (kind, values) in [("label", &labels), ("resources", &resources)] {
            tags.extend(values.iter().map(|(key, value)| (format!("{AUTOSCALER_TAG}/{kind}/{key}"), value)));
        }
        Ok(json!({"labels": labels, "resources": resources, "clusterAutoscalerTags": tags}))
    }
}
