//! Good reviews while the webhook is crowded, with a real controller and API server behind it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use gatefold_testbed::{
    ids::{ARRIA10, NLB3},
    manifest::{function, list},
    sandbox::Sandbox,
};
use tokio::{io::AsyncWriteExt, time::Instant};

use super::{control_plane, start, webhook};
use crate::{
    api::Api,
    https::Connection,
    load::Load,
    measure::{Latencies, descriptors, megabytes, report},
    review::{FUNCTION, review},
};

/// Over twice what the webhook keeps open.
const CROWD: usize = 5000;
const PERIOD: Duration = Duration::from_secs(4);
const GOOD_PER_SECOND: u32 = 200;
const HALF_A_REVIEW: &[u8] = b"POST /pods HTTP/1.1\r\nhost: localhost\r\ncontent-length: 5000\r\n\r\n{";

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, control_plane(1, 1))?;
    for (namespace, stem) in floods() {
        // Enough for a refusal to make its longest search for similar names.
        let names = (0..300).map(|n| function(&format!("{stem}-{n}"), ARRIA10, NLB3, "region"));
        bed.kube.create_namespace(namespace)?.apply(&list(names))?;
    }
    super::settle(&bed)?;
    let (endpoint, pid) = (webhook(&bed, 0)?, bed.gatefold()?.webhooks.replicas[0].id());
    let good = Load { endpoint: endpoint.clone(), reviews: [review("team", FUNCTION, 1)].into(), allowed: true };
    observe("alone", &good, good.connections().await?).await?;

    for (kind, words) in [("idle", &b""[..]), ("slow", HALF_A_REVIEW)] {
        let arrive = async |_| {
            let mut connection = endpoint.handshake().await?;
            connection.write_all(words).await?;
            anyhow::Ok(connection)
        };
        // Opened first and left idle, as the API server's are. The benchmark fails if the crowd displaces one.
        let kept = good.connections().await?;
        // Many at a time, so that the first slow ones have not timed out when the good reviews end.
        let _crowd: Vec<_> = stream::iter(0..CROWD).map(arrive).buffer_unordered(64).try_collect().await?;
        let label = format!("{CROWD} {kind} connections");
        observe(&label, &good, kept).await?;
        report(format!("{label}: webhook"), format!("{:.0} MB, {} descriptors", megabytes(pid)?, descriptors(pid)?));
    }

    let mut api = Api::connect(&bed.cluster).await?;
    for (namespace, stem) in floods() {
        let unknown = (0..1000).map(|n| review(namespace, &format!("{stem}-{n}-typo"), 1));
        let flood = Load { endpoint: endpoint.clone(), reviews: unknown.collect(), allowed: false };
        let (kept, before) = (good.connections().await?, api.requests_served("").await?);
        let (refused, ()) = tokio::try_join!(flood.flat_out(PERIOD), observe(namespace, &good, kept))?;
        let requests = api.requests_served("").await? - before;
        report(format!("{namespace}: flood"), format!("{refused} refusals and {requests} API requests in {PERIOD:?}"));
    }
    Ok(())
}

/// Each flood's namespace, and how its names begin. With their endings, the long ones have the 63 characters that a
/// resource's name may have.
fn floods() -> [(&'static str, String); 2] {
    [("unknown-names", "arria10.dcp1.2-function".to_owned()), ("long-unknown-names", "x".repeat(54))]
}

/// A good review that fails ends the benchmark.
async fn observe(label: &str, good: &Load, kept: Vec<Connection>) -> Result<()> {
    let newcomers = async {
        let (mut latencies, end) = (Latencies::default(), Instant::now() + PERIOD);
        while Instant::now() < end {
            let begun = Instant::now();
            good.send(&mut good.endpoint.connect().await?).await?;
            latencies.0.push(begun.elapsed());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(latencies)
    };
    let (kept, new) = tokio::try_join!(good.paced_on(kept, GOOD_PER_SECOND, PERIOD), newcomers)?;
    report(format!("{label}: on open connections"), kept);
    report(format!("{label}: on new connections"), new);
    Ok(())
}
