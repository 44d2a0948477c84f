use anyhow::Result;
use gatefold_crds::Cordon as Entry;

use super::remote_card::RemoteCard;
use crate::fleet;

/// Keep new pods off a card. A pod that holds it runs on
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga cordon node-1 0000:3b:00.0 --reason fan")]
pub struct Cordon {
    /// Why, for others to see
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    card: RemoteCard,
}

/// Let new pods have a cordoned card again
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga uncordon node-1 0000:3b:00.0")]
pub struct Uncordon {
    #[command(flatten)]
    card: RemoteCard,
}

impl Cordon {
    pub fn run(self) -> Result<()> {
        change(self.card, "cordoned", |cordons, address| fleet::cordon(cordons, address, self.reason.clone()))
    }
}

impl Uncordon {
    pub fn run(self) -> Result<()> {
        change(self.card, "uncordoned", |cordons, address| cordons.retain(|cordon| cordon.pci_address != address))
    }
}

fn change(card: RemoteCard, outcome: &str, edit: impl Fn(&mut Vec<Entry>, &str)) -> Result<()> {
    let card = card.find()?;
    let has_changed =
        card.cluster.edit_fpga_node(&card.node_name, |spec| edit(&mut spec.cordons, &card.pci_address))?;
    let already = if has_changed { "" } else { "is already " };
    card.report(&format!("{already}{outcome}"))
}
