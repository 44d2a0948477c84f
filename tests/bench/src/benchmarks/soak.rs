//! Watches one controller, one webhook and one agent, while mappings, cards and clients come and go, and the other
//! replicas and the API server are killed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use gatefold_testbed::{
    Testbed,
    ids::{ARRIA10, SLOTS},
    manifest::function,
    sandbox::Sandbox,
    simulator::CardSpec,
    testbed::Setup,
    wait::within,
};
use tokio::time::{MissedTickBehavior, interval};

use super::{PATIENCE, control_plane, start, webhook};
use crate::{
    api::{self, Api},
    clients::{Agent, Clients},
    load::Load,
    measure::{descriptors, megabytes, private_megabytes, report},
    review::{FUNCTION, review},
};

const MINUTES: u32 = 15;
const AGENTS: usize = 50;
const LIVE_MAPPINGS: usize = 50;

pub async fn run(sandbox: &Arc<Sandbox>) -> Result<()> {
    let bed = start(sandbox, Setup { cards: true, ..control_plane(2, 2) })?;
    let (controllers, webhooks) = (&bed.gatefold()?.controllers, &bed.gatefold()?.webhooks);
    bed.plug::<2>()?;
    let agent = bed.start_agent("region")?;
    let agents = Agent::enrol(&bed, 0..AGENTS).await?;
    let watched = [("controller", &controllers.replicas[0]), ("webhook", &webhooks.replicas[0]), ("agent", &agent)];
    let good = Load { endpoint: webhook(&bed, 0)?, reviews: [review("team", FUNCTION, 1)].into(), allowed: true };

    let (begun, mut mappings, mut reviews) = (Instant::now(), 0, 0);
    for minute in 1..=MINUTES {
        controllers.replicas[1].restart()?;
        webhooks.replicas[1].restart()?;
        // Cuts the streams of the webhooks and the agent.
        controllers.proxy.swallow_open_connections();
        controllers.proxy.restore();
        if minute % 5 == 3 {
            bed.cluster.api_server.restart()?;
            within(PATIENCE, "the API server", || bed.kube.run(&["get", "--raw=/readyz"]))?;
        }
        let card = bed.cards()?.plug(CardSpec::dfl(SLOTS[2]))?;
        let mut clients = Clients::of(&bed, &controllers.addresses[..1])?;
        agents.iter().for_each(|agent| clients.add_agent(agent));

        let period = (Duration::from_secs(60) * minute).saturating_sub(begun.elapsed());
        reviews += tokio::try_join!(good.paced(50, period), churn(&bed, &mut mappings, period))?.0.0.len();
        let mut usage = Vec::new();
        for (name, daemon) in watched {
            ensure!(daemon.is_running(), "the {name} has exited");
            let (all, private) = (megabytes(daemon.id())?, private_megabytes(daemon.id())?);
            usage.push(format!("{name} {all:.1} MB ({private:.2} private) {} fds", descriptors(daemon.id())?));
        }
        println!("  minute {minute:>2}: {}", usage.join(", "));
        card.unplug()?;
    }
    report("in all", format!("{mappings} mappings made, {reviews} good reviews and none refused"));
    Ok(())
}

/// Five times a second: makes a mapping, deletes an old one, and asks for an unknown name on a new connection.
async fn churn(bed: &Testbed, made: &mut usize, period: Duration) -> Result<()> {
    let (mut api, path) = (Api::connect(&bed.cluster).await?, api::functions("team"));
    let unknown = Load { endpoint: webhook(bed, 0)?, reviews: [review("team", "unknown", 1)].into(), allowed: false };
    let (end, mut ticks) = (Instant::now() + period, interval(Duration::from_millis(200)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    while ticks.tick().await.into_std() < end {
        api.create(&path, &function(&format!("churn-{made}"), ARRIA10, &format!("{made:032x}"), "region")).await?;
        if let Some(old) = made.checked_sub(LIVE_MAPPINGS) {
            api.delete(&format!("{path}/churn-{old}")).await?;
        }
        *made += 1;
        unknown.send(&mut unknown.endpoint.connect().await?).await?;
    }
    Ok(())
}
