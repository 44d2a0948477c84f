use std::path::PathBuf;

use gatefold_bitstream::{Bitstream, Format, OpenCl, UserClocks};
use gatefold_model::id::{AfuId, Digest, InterfaceId};

use crate::{
    node::Bitstreams,
    output::{self, Output},
};

/// Check a GBS or AOCX file and show its IDs
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kubectl fpga bitstream info nlb3.gbs
  kubectl fpga bitstream info kernel.aocx -o json")]
pub struct Info {
    /// A GBS or AOCX file
    file: PathBuf,
    #[command(flatten)]
    bitstreams: Bitstreams,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    format: Format,
    name: Option<&'a str>,
    interface_id: InterfaceId,
    afu_id: AfuId,
    digest: Digest,
    file_bytes: usize,
    payload_bytes: usize,
    signed: bool,
    user_clocks: Option<UserClocks>,
    opencl: Option<&'a OpenCl>,
    install_path: String,
}

impl Info {
    pub fn run(self) -> anyhow::Result<()> {
        let bitstream = Bitstream::read(&self.file)?;
        let report = Report {
            format: bitstream.format(),
            name: bitstream.name(),
            interface_id: bitstream.interface(),
            afu_id: bitstream.afu(),
            digest: bitstream.digest(),
            file_bytes: bitstream.file().len(),
            payload_bytes: bitstream.payload().len(),
            signed: bitstream.is_signed(),
            user_clocks: bitstream.user_clocks(),
            opencl: bitstream.opencl(),
            install_path: self.bitstreams.store().path_of(&bitstream).display().to_string(),
        };
        self.output.print(&report, text)
    }
}

fn text(report: &Report) -> String {
    let opencl = report.opencl;
    output::fields([
        ("Format", Some(report.format.to_string())),
        ("Name", report.name.map(str::to_owned)),
        ("Interface ID", Some(report.interface_id.to_string())),
        ("AFU ID", Some(report.afu_id.to_string())),
        ("Hash", opencl.and_then(|opencl| opencl.hash).map(|hash| hash.to_string())),
        ("Board", opencl.and_then(|opencl| opencl.board.clone())),
        ("Target", opencl.and_then(|opencl| opencl.target.clone())),
        ("Version", opencl.and_then(|opencl| opencl.version.clone())),
        ("Digest", Some(report.digest.to_string())),
        ("File bytes", Some(report.file_bytes.to_string())),
        ("Payload bytes", Some(report.payload_bytes.to_string())),
        ("Signed", Some(report.signed.to_string())),
        ("User clocks", report.user_clocks.map(|clocks| format!("{clocks} (not set by Gatefold)"))),
        ("Install path", Some(report.install_path.clone())),
    ])
}
