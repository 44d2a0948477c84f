//! The agent's traffic with the controller.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use gatefold_model::{
    admission::Holding,
    ledger::{Claim, Holder},
    table::Table,
};
use gatefold_proto::{
    Mirror, optional,
    v1::{
        self, GetGrantRequest, ListClaimsRequest, NodeReport, NodeSettings, node_update::Update,
        nodes_client::NodesClient,
    },
};
use gatefold_service::client::{Controller, Session};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::WatchStream;
use tracing::{info, warn};

use crate::node::{Inventory, Node};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough to ride out a move to another replica. Kubelet would not try again for 10 s.
const RECONNECT_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Uplink {
    pub controller: Controller,
    pub node_name: String,
}

impl Uplink {
    /// Keeps the controller told of the inventory, and the node told of its mode and mappings.
    pub async fn sync(&self, node: &Node, mirror: &Mirror) {
        let reports = watch::Sender::new(NodeReport::default());
        let mut inventories = node.inventory.subscribe();
        let _ = inventories.wait_for(Option::is_some).await;
        let report = async {
            loop {
                if let Some(inventory) = inventories.borrow_and_update().clone() {
                    reports.send_modify(|report| *report = self.report(inventory, report.sequence));
                }
                let _ = inventories.changed().await;
            }
        };
        tokio::select! {
            biased;
            () = report => {}
            () = self.controller.keep_connected(|session| converse(session, &reports, node, mirror)) => {}
        }
    }

    fn report(&self, inventory: Inventory, last_sequence: i64) -> NodeReport {
        let cards = inventory.cards.into_iter().map(Into::into).collect();
        // The clock makes the sequence rise across restarts, with nothing to store.
        let clock =
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis().try_into().unwrap_or(0));
        NodeReport {
            node: Some(v1::Node { name: self.node_name.clone(), mode: inventory.mode.to_string(), cards }),
            sequence: last_sequence.saturating_add(1).max(clock),
        }
    }

    pub async fn holding(&self, holder: Holder) -> Result<Holding> {
        let deadline = Instant::now() + RECONNECT_PATIENCE;
        while self.controller.channel().is_err() && Instant::now() < deadline {
            sleep(Duration::from_millis(100)).await;
        }
        let mut client = NodesClient::new(self.controller.channel()?);
        let request = GetGrantRequest { node: self.node_name.clone(), holder: Some(holder.into()) };
        let reply = timeout(CALL_TIMEOUT, client.get_grant(request))
            .await
            .context("the controller did not answer")??
            .into_inner();
        let grants = reply.grants.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
        Ok(Holding { mode: optional(&reply.mode)?, grants })
    }

    pub async fn claims(&self) -> Result<Vec<Claim>> {
        let mut client = NodesClient::new(self.controller.channel()?);
        let call = client.list_claims(ListClaimsRequest { node: self.node_name.clone() });
        let reply = timeout(CALL_TIMEOUT, call).await.context("the controller did not answer")??.into_inner();
        Ok(reply.claims.into_iter().map(Into::into).collect())
    }
}

async fn converse(session: Session, reports: &watch::Sender<NodeReport>, node: &Node, mirror: &Mirror) -> Result<()> {
    let mut client = NodesClient::new(session.channel.clone());
    let mut updates = client.sync(WatchStream::new(reports.subscribe())).await?.into_inner();
    session.established();
    info!("connected to a controller");
    let mut partial = Table::default();
    while let Some(message) = updates.message().await? {
        match message.update {
            Some(Update::Settings(settings)) => apply(&settings, reports, node)?,
            Some(Update::Mappings(update)) => drop(mirror.apply(update, &mut partial)),
            None => {}
        }
    }
    Ok(())
}

fn apply(settings: &NodeSettings, reports: &watch::Sender<NodeReport>, node: &Node) -> Result<()> {
    if reports.borrow().sequence < settings.stored_sequence {
        reports.send_modify(|report| report.sequence = settings.stored_sequence.saturating_add(1));
    }
    match optional(&settings.mode) {
        Ok(mode) => {
            if node.amend(|ledger| Ok(std::mem::replace(&mut ledger.mode_override, mode)))? != mode {
                info!(mode = mode.map_or("as the flag says", |mode| mode.as_str()), "changing the mode");
            }
        }
        Err(error) => warn!(%error, "keeping the current mode"),
    }
    Ok(())
}
