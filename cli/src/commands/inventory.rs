use gatefold_model::{
    inventory::{self, CardStatus},
    mode::Mode,
};

use crate::{
    node::Node,
    output::{self, Output, cell},
};

/// Show this host's cards as an agent would advertise them, without a cluster
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl fpga inventory
  kubectl fpga inventory --mode region --host-root /host -o json")]
pub struct Inventory {
    /// The agent's mode: af, region or regiondevel
    #[arg(long, env = "GATEFOLD_MODE", default_value = "af")]
    mode: Mode,
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Report {
    cards: Vec<CardStatus>,
}

impl Inventory {
    pub fn run(self) -> anyhow::Result<()> {
        let (mut cards, records) = (self.node.host()?.cards()?, self.node.state.records());
        for card in &mut cards {
            records.mark_tenant_images(card).iter().for_each(output::warn);
        }
        self.output.print(&Report { cards: inventory::preview(&cards, self.mode) }, |report| {
            output::table(["CARD", "DRIVER", "NUMA", "DEVICES", "RESOURCES", "HEALTH"], report.cards.iter().map(row))
        })
    }
}

fn row(card: &CardStatus) -> [String; 6] {
    [
        card.pci_address.clone(),
        cell(card.driver.as_ref()),
        cell(card.numa_node),
        card.devices.len().to_string(),
        cell((!card.resources.is_empty()).then(|| card.resources.join(","))),
        match &card.note {
            Some(note) if card.health.healthy => format!("{} ({note})", output::health(&card.health)),
            _ => output::health(&card.health),
        },
    ]
}
