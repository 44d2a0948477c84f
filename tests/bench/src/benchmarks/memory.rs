//! The webhook's memory, with a small table and a large one.

use std::time::Duration;

use anyhow::Result;
use gatefold_testbed::{cluster::Pki, sandbox::Sandbox};

use crate::{
    feeder::FedWebhook,
    measure::{megabytes, peak_megabytes, report},
};

pub async fn run(sandbox: &Sandbox) -> Result<()> {
    let pki = Pki::create(sandbox)?;
    for mappings in [20, 100_000] {
        let webhook = FedWebhook::start(sandbox, &pki, mappings).await?;
        let pid = webhook.process.id();
        let note = |when: &str| {
            let figure = format!("{:.1} MB, peak {:.1} MB", megabytes(pid)?, peak_megabytes(pid)?);
            report(format!("{mappings} mappings, {when}"), figure);
            anyhow::Ok(())
        };
        note("idle")?;
        webhook.load(1).flat_out(Duration::from_secs(2)).await?;
        note("after reviews")?;
        for _ in 0..5 {
            webhook.send_snapshot().await?;
        }
        note("after five more snapshots")?;
    }
    Ok(())
}
