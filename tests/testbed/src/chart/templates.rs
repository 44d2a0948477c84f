//! Parts of the chart, for suites that run the daemons as plain processes.

use anyhow::Result;

use crate::{Testbed, checkout, daemons::SYSTEM_NAMESPACE};

/// Gives the YAML of these files in the chart's `templates`. `flags` go to Helm.
pub fn render(bed: &Testbed, files: &[&str], flags: &[&str]) -> Result<String> {
    let chart = checkout("deploy/chart").display().to_string();
    let only: Vec<_> = files.iter().map(|file| format!("--show-only=templates/{file}")).collect();
    let mut args = [&["template", "gatefold", &chart], flags].concat();
    args.extend(only.iter().map(String::as_str));
    bed.kube.in_namespace(SYSTEM_NAMESPACE).helm(&args)
}

pub fn apply(bed: &Testbed, files: &[&str], flags: &[&str]) -> Result<()> {
    let yaml = render(bed, files, flags)?;
    bed.kube.in_namespace(SYSTEM_NAMESPACE).run_with_input(&["apply", "--filename=-"], &yaml).map(drop)
}
