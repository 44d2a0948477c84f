use anyhow::{Result, bail, ensure};
use gatefold_crds::FpgaNode;
use gatefold_model::{
    resource,
    share::{self, MAX_PODS},
};

use super::remote_card::RemoteCard;
use crate::{cluster::object_name, fleet};

const ALVEO_DRIVER: &str = "xrt";

/// Offer an Alveo card to several pods of one namespace
///
/// The card then has a resource name of its own, which an FpgaAlias or a Bitstream of the namespace gives to its pods.
/// A pod that holds the card runs on, and the change waits for it to end.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga share node-1 0000:81:00.1 --with team-a --name vadd --max-pods 4")]
pub struct Share {
    #[command(flatten)]
    card: RemoteCard,
    /// The namespace whose pods get the card
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name)]
    with: String,
    /// The end of the resource's name. Cards with one name are interchangeable, so use one for each xclbin
    #[arg(long, value_parser = object_name)]
    name: String,
    /// How many pods may have it at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PODS)))]
    max_pods: u32,
}

/// Offer a shared card whole again, once its pods have ended
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga unshare node-1 0000:81:00.1")]
pub struct Unshare {
    #[command(flatten)]
    card: RemoteCard,
}

impl Share {
    pub fn run(self) -> Result<()> {
        let card = self.card.find()?;
        check_shareable(&card.node, &card.pci_address)?;
        let pci_address = card.pci_address.clone();
        let share = share::Share { pci_address, namespace: self.with, name: self.name, max_pods: self.max_pods };
        resource::check(&share.resource())?;
        card.cluster.edit_fpga_node(&card.node_name, |spec| {
            spec.shares.retain(|other| other.pci_address != share.pci_address);
            spec.shares.push(share.clone());
        })?;
        ensure!(
            card.cluster.fpga_node(&card.node_name)?.spec.shares.contains(&share),
            "it was not kept; is the FpgaNode CRD up to date?"
        );
        card.report(&format!("shared as {} units of {}", share.max_pods, share.resource()))
    }
}

impl Unshare {
    pub fn run(self) -> Result<()> {
        let card = self.card.find()?;
        let is_another = |share: &share::Share| share.pci_address != card.pci_address;
        let was_shared = card.cluster.edit_fpga_node(&card.node_name, |spec| spec.shares.retain(is_another))?;
        card.report(if was_shared { "unshared" } else { "is not shared" })
    }
}

fn check_shareable(node: &FpgaNode, address: &str) -> Result<()> {
    let Some(card) = fleet::cards_of(node).map(|card| card.status).find(|card| card.pci_address == address) else {
        return Ok(());
    };
    ensure!(card.driver.as_deref() == Some(ALVEO_DRIVER), "card {address} is no Alveo card under XRT");
    match &card.note {
        Some(note) if card.devices.is_empty() => bail!("card {address} is not offered: {note}"),
        _ => Ok(()),
    }
}
