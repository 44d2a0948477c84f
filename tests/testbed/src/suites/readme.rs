//! The README's own lines, in a shell. This is listed in the suite `install`.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    Testbed,
    bitstream::Gbs,
    chart::{Release, VERSION, name_images},
    checkout,
    ids::{ARRIA10, NLB3},
    image::BUSYBOX,
    manifest::MAIN,
    reader::{Reader, blocks},
    wait::eventually,
};

/// What the reader puts in place of `YOUR_REGISTRY`.
const REGISTRY: &str = "registry.gatefold.test";

pub fn the_readmes_install_runs_the_readmes_pod(bed: &Testbed) -> Result<()> {
    let readme = fs::read_to_string(checkout("README.md"))?;
    let lines =
        blocks(&readme, "sh").find(|block| block.contains("helm install")).context("the README has no install")?;
    let shown: Value = serde_saphyr::from_str(blocks(&readme, "yaml").next().context("the README shows no pod")?)?;
    let pod: Value = serde_saphyr::from_str(&fs::read_to_string(checkout("deploy/examples/pod.yaml"))?)?;
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["resources"], shown["spec"]["containers"][0]["resources"]);

    // What the reader has by then: a card, a function's file, images, and a checkout.
    let (release, [card]) = (Release::absent(bed)?, bed.plug()?);
    let reader = Reader::new(bed)?;
    reader.save("nlb3.gbs", Gbs::new(ARRIA10, NLB3).bytes())?;
    name_images(REGISTRY, VERSION)?;
    let image = container["image"].as_str().context("the pod has no image")?;
    bed.cluster.node()?.ctr(&["images", "tag", "--force", BUSYBOX, image])?;

    let shell = |line: &str| reader.run(line).map_err(|error| release.explain(error));
    let lines = lines.replace("\\\n", "").replace("YOUR_REGISTRY", REGISTRY);
    // In place of the line that builds the plugin, the reader has the one that was built with this program.
    for line in lines.lines().filter(|line| !line.starts_with("cargo install ")) {
        if line.starts_with("kubectl apply ") {
            // A Service can have its endpoints a moment after Helm has seen the pods ready. Nobody types that fast.
            eventually(line, || shell(line))?;
        } else {
            shell(line)?;
        }
    }

    assert_eq!(bed.devices_in("nlb3", MAIN)?, [card.device_id(0)]);
    let port = card.port(0)?;
    assert_eq!((port.afu.as_str(), port.loads), (NLB3, 1));
    Ok(())
}
