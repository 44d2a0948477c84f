//! An agent with eight simulated cards, under a real kubelet and containerd.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use gatefold_testbed::{
    Testbed,
    bitstream::Gbs,
    cluster::{Level, NODE},
    ids::{ARRIA10, NLB0, NLB0_RESOURCE, NLB3, REGION_RESOURCE},
    manifest::{Container, MAIN, Pod},
    sandbox::Sandbox,
    simulator::CardSpec,
    testbed::Setup,
};

use super::{control_plane, start};
use crate::{
    api::{self, Api},
    measure::{cpu, median, megabytes, private_megabytes, report},
    review::FUNCTION,
};

const CARDS: u32 = 8;
const ATTRIBUTE: &str = "sys/bus/pci/devices/0000:10:00.0/vendor";
const READS: u32 = 10_000;
const IDLE_PERIOD: Duration = Duration::from_secs(30);

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, Setup { level: Level::Node, cards: true, ..control_plane(1, 1) })?;
    for bus in 0x10..0x10 + CARDS {
        bed.cards()?.plug(CardSpec::dfl(&format!("0000:{bus:02x}:00.0")))?.set_load_time(Duration::ZERO)?;
    }
    bed.map_preprogrammed("nlb0", NLB0)?;
    Gbs::new(ARRIA10, NLB3).install(&bed.gatefold()?.bitstreams)?;

    // Each read of the simulator is a round trip through FUSE, which sysfs does not need.
    let copy = sandbox.folder.join("plain");
    copy_tree(bed.cards()?.root(), &copy)?;
    report_read("sysfs", Path::new("/sys/class/net/lo/mtu"))?;
    report_read("plain files", &copy.join(ATTRIBUTE))?;
    report_read("the simulator", &bed.cards()?.root().join(ATTRIBUTE))?;
    let agent = bed.gatefold()?.start_agent(NODE, &copy, "af", &[])?;
    watch_idle(&bed, "plain files", agent.id())?;
    agent.terminate()?;
    bed.wait_for_offer(NLB0_RESOURCE, 0)?;
    let agent = bed.start_agent("af")?;
    watch_idle(&bed, "the simulator", agent.id())?;

    compare_starts(&bed, "af", "nlb0").await?;
    bed.kube.run(&["delete", "pods", "--all"])?;
    bed.gatefold()?.set_mode(NODE, "region")?;
    bed.wait_for_offer(REGION_RESOURCE, CARDS)?;
    compare_starts(&bed, "region", FUNCTION).await?;
    report("agent after the starts", memory(agent.id())?);
    Ok(())
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if from.is_symlink() {
        symlink(fs::read_link(from)?, to)?;
    } else if from.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))?;
        }
    } else {
        // Device nodes and some attributes cannot be read.
        fs::write(to, fs::read(from).unwrap_or_default())?;
    }
    Ok(())
}

/// Shows which of the two stand-ins is more like the real thing.
fn report_read(source: &str, attribute: &Path) -> Result<()> {
    let begun = Instant::now();
    for _ in 0..READS {
        fs::read(attribute).with_context(|| format!("cannot read {}", attribute.display()))?;
    }
    report(format!("reading an attribute, on {source}"), format!("{:.1?}", begun.elapsed() / READS));
    Ok(())
}

fn watch_idle(bed: &Testbed, source: &str, pid: u32) -> Result<()> {
    bed.wait_for_offer(NLB0_RESOURCE, CARDS)?;
    let before = cpu(pid)?;
    sleep(IDLE_PERIOD);
    let share = (cpu(pid)? - before).div_duration_f64(IDLE_PERIOD) * 100.0;
    report(format!("idle agent, on {source}"), format!("{share:.2}% of a core, {}", memory(pid)?));
    Ok(())
}

fn memory(pid: u32) -> Result<String> {
    Ok(format!("{:.1} MB, {:.1} MB of it private", megabytes(pid)?, private_megabytes(pid)?))
}

async fn compare_starts(bed: &Testbed, mode: &str, function: &str) -> Result<()> {
    let container = Container::new(MAIN).script("echo started; exec sleep 3600");
    let (mut without, mut with) = (Vec::new(), Vec::new());
    for n in 0..CARDS {
        without.push(time_start(bed, &format!("plain-{mode}-{n}"), container.clone()).await?);
        with.push(time_start(bed, &format!("fpga-{mode}-{n}"), container.clone().limit(function, 1)).await?);
    }
    for (kind, mut times) in [("without", without), ("with", with)] {
        times.sort_by(f64::total_cmp);
        let range = format!("{:.0} to {:.0}", times[0], times[times.len() - 1]);
        report(format!("start in mode {mode}, {kind} a card"), format!("median {:.0} ms, {range}", median(times)));
    }
    Ok(())
}

/// Milliseconds from the request that creates the pod to its container's first output, as containerd stamps it.
async fn time_start(bed: &Testbed, name: &str, container: Container) -> Result<f64> {
    let mut api = Api::connect(&bed.cluster).await?;
    let begun = SystemTime::now();
    api.create(&api::pods("team"), &Pod::new(name).container(container)).await?;
    // Polling would compete with the start.
    sleep(Duration::from_secs(1));
    bed.kube.wait_until_running(name)?;
    let log = bed.kube.run(&["logs", name, "--timestamps"])?;
    let (time, _) = log.split_once(' ').context("the container logged nothing")?;
    Ok(humantime::parse_rfc3339(time)?.duration_since(begun)?.as_secs_f64() * 1e3)
}
