use anyhow::ensure;
use gatefold_device::Entry;
use gatefold_model::id::Digest;
use serde::Serialize;

use crate::{
    node::State,
    output::{self, Output},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the bitstreams that this node refuses to load
    #[command(after_help = "Examples:\n  kubectl fpga bitstream quarantine list")]
    List {
        #[command(flatten)]
        state: State,
        #[command(flatten)]
        output: Output,
    },
    /// Let this node load a bitstream again
    #[command(after_help = "\
Examples:
  kubectl fpga bitstream quarantine lift sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08")]
    Lift {
        /// As `quarantine list` and `bitstream info` print it
        digest: Digest,
        #[command(flatten)]
        state: State,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Serialize)]
struct List {
    bitstreams: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    digest: Digest,
    #[serde(flatten)]
    entry: Entry,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List { state, output } => {
                let items = state.quarantine().list()?.into_iter().map(|(digest, entry)| Item { digest, entry });
                let row = |item: &Item| [item.digest.to_string(), item.entry.card.clone(), item.entry.cause.clone()];
                output.print(&List { bitstreams: items.collect() }, |list| {
                    output::table(["DIGEST", "CARD", "CAUSE"], list.bitstreams.iter().map(row))
                })
            }
            Self::Lift { digest, state, output } => {
                ensure!(state.quarantine().lift(digest)?, "{digest} is not quarantined on this node");
                output.print(&serde_json::json!({"digest": digest, "result": "lifted"}), |_| format!("{digest} lifted"))
            }
        }
    }
}
