use anyhow::Result;
use gatefold_model::repair::DISMISS;

use super::remote_card::RemoteCard;
use crate::repairs;

/// Stop listing a card that has left its node for good
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga dismiss node-1 0000:3b:00.0")]
pub struct Dismiss {
    #[command(flatten)]
    card: RemoteCard,
}

impl Dismiss {
    pub fn run(self) -> Result<()> {
        let card = self.card.find()?;
        repairs::ask(&card.cluster, &card.node_name, DISMISS, &card.pci_address)?;
        card.report("dismissed")
    }
}
