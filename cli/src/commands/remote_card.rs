//! The arguments of the commands that change one card through its `FpgaNode`.

use anyhow::Result;
use gatefold_crds::FpgaNode;
use gatefold_text::printable;

use crate::{
    cluster::{Cluster, Connection, object_name},
    fleet, output,
};

#[derive(clap::Args)]
pub struct RemoteCard {
    /// The card's node
    #[arg(value_parser = object_name)]
    node: String,
    /// The card's address. The domain 0000: may be left out
    pci_address: String,
    #[command(flatten)]
    connection: Connection,
}

pub struct FoundCard {
    pub cluster: Cluster,
    pub node_name: String,
    pub node: FpgaNode,
    /// In full, as the `FpgaNode` has it.
    pub pci_address: String,
}

impl RemoteCard {
    pub fn find(self) -> Result<FoundCard> {
        let cluster = self.connection.open()?;
        let node = cluster.fpga_node(&self.node)?;
        let pci_address = fleet::address_on(&node, &self.pci_address)?;
        Ok(FoundCard { cluster, node_name: self.node, node, pci_address })
    }
}

impl FoundCard {
    /// Tells the user what became of the card.
    pub fn report(&self, outcome: &str) -> Result<()> {
        output::write(format!("card {} of {} {outcome}\n", printable(&self.pci_address), self.node_name))
    }
}
