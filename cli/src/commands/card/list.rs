use super::view::{CardView, FixedDeviceView, PortView, Viewer};
use crate::{
    node::Node,
    output::{self, Output, cell},
};

/// List this host's cards, with their ports and other devices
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
        let cards = self.node.host()?.cards()?.iter().map(|card| viewer.view(card)).collect();
        self.output.print(&Report { cards }, |report| {
            let rows = report.cards.iter().flat_map(|card| {
                let portless = (card.ports.is_empty() && card.fixed_devices.is_empty()).then_some(None);
                let ports = card.ports.iter().map(Some).chain(portless).map(|port| row(card, port));
                ports.chain(card.fixed_devices.iter().map(|device| device_row(card, device)))
            });
            output::table(["CARD", "MANAGEMENT", "PORT", "NODE", "INTERFACE", "AFU", "HEALTH", "HOLDER"], rows)
        })
    }
}

fn device_row(card: &CardView, device: &FixedDeviceView) -> [String; 8] {
    let [address, management, port, _, interface, afu, ..] = row(card, None);
    let nodes = cell((!device.nodes.is_empty()).then(|| device.nodes.join(",")));
    let health = device.health.reason.as_deref().unwrap_or("Healthy").to_owned();
    [address, management, port, nodes, interface, afu, health, cell(device.holder.as_ref())]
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
