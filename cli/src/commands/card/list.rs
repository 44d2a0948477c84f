use super::view::{CardView, PortView, Viewer};
use crate::{
    node::Node,
    output::{self, Output, cell},
};

/// List this host's cards and their ports
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga card list\n  kubectl fpga card list -o json")]
pub struct List {
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Report {
    cards: Vec<CardView>,
}

impl List {
    pub fn run(self) -> anyhow::Result<()> {
        let viewer = Viewer::new(&self.node.state);
        let cards = self.node.host().cards()?.iter().map(|card| viewer.view(card)).collect();
        self.output.print(&Report { cards }, |report| {
            let rows = report.cards.iter().flat_map(|card| {
                let portless = card.ports.is_empty().then_some(None);
                card.ports.iter().map(Some).chain(portless).map(|port| row(card, port))
            });
            output::table(["CARD", "MANAGEMENT", "PORT", "NODE", "INTERFACE", "AFU", "HEALTH", "HOLDER"], rows)
        })
    }
}

fn row(card: &CardView, port: Option<&PortView>) -> [String; 8] {
    let reason = port.map_or(&card.health, |port| &port.health).reason.as_deref();
    [
        card.pci_address.clone(),
        cell(card.management_node.as_ref()),
        cell(port.map(|port| port.number)),
        cell(port.map(|port| &port.node)),
        cell(card.interface_id),
        cell(port.and_then(|port| port.afu_id)),
        reason.unwrap_or(if card.loading { "Loading" } else { "Healthy" }).to_owned(),
        cell(port.and_then(|port| port.holder.as_ref())),
    ]
}
