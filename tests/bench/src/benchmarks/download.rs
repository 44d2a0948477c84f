//! What downloading a large bitstream adds to the memory of a controller and an agent.

use std::sync::Arc;

use anyhow::Result;
use gatefold_testbed::{
    bitstream::Gbs,
    cluster::NODE,
    ids::{ARRIA10, NLB3},
    manifest::object,
    registry::{PASSWORD, Registry},
    sandbox::Sandbox,
    testbed::Setup,
};
use serde_json::json;

use super::{control_plane, start};
use crate::measure::{peak_megabytes, report};

const FILE_SIZE: usize = 500_000_000;

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, Setup { cards: true, ..control_plane(1, 0) })?;
    bed.plug::<1>()?;
    let (agent, registry) = (bed.start_agent("region")?, Registry::private(&bed)?);
    registry.write("large.gbs", Gbs::new(ARRIA10, NLB3).padding(FILE_SIZE).bytes())?;
    registry.oras(&["push", &registry.image("large:1"), "large.gbs"])?;
    registry.apply_secrets(&bed.kube, PASSWORD)?;
    bed.kube.apply(&object("FpgaPool", "all", json!({"nodes": [NODE]})))?;

    let controller = bed.gatefold()?.controllers.replicas[0].id();
    let peaks = || anyhow::Ok([peak_megabytes(controller)?, peak_megabytes(agent.id())?]);
    let before = peaks()?;
    bed.kube.apply(&registry.bitstream("large", "large:1", json!({"pools": ["all"]})))?;
    bed.kube.wait_for_field("bitstream/large", "/status/prefetch/cachedNodes", 1)?;
    for ((daemon, before), after) in ["controller", "agent"].into_iter().zip(before).zip(peaks()?) {
        report(format!("the {daemon}'s peak"), format!("{before:.1} MB before, {after:.1} MB after"));
    }
    Ok(())
}
