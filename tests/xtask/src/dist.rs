//! What a release consists of: binaries, image archives, the packaged chart, and their checksums.

// Depending on the testbed instead would have every `cargo xtask` compile it twice.
#[path = "../../testbed/src/image/archive.rs"]
#[allow(dead_code, reason = "the testbed makes further kinds of image")]
mod archive;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use self::archive::{Image, PARTS};
use crate::{
    command::{WORKSPACE, run},
    manifests::helm,
    release,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BINARIES: [&str; 4] = ["gatefold-agent", "gatefold-controller", "gatefold-webhook", "kubectl-fpga"];

/// Replaces `dist` in the checkout.
pub fn write(binaries: Option<PathBuf>) -> Result<()> {
    let binaries = binaries.map_or_else(|| release::build(&BINARIES), Ok)?;
    // Put together on the side, so that a failure leaves no half of a release.
    let workspace = fs::canonicalize(WORKSPACE)?;
    let draft = tempfile::Builder::new().prefix(".dist-").tempdir_in(&workspace)?;
    let (folder, dist) = (draft.path().join("dist"), workspace.join("dist"));
    fs::create_dir(&folder)?;
    for name in BINARIES {
        let source = binaries.join(name);
        fs::copy(&source, folder.join(name)).with_context(|| format!("cannot copy {}", source.display()))?;
    }
    for part in PARTS {
        Image::gatefold(part, VERSION, &folder)?.save(&folder.join(format!("gatefold-{part}-{VERSION}.image.tar")))?;
    }
    run(helm()?.args(["package", "deploy/chart", "--destination"]).arg(&folder))?;
    fs::copy(workspace.join("LICENSE"), folder.join("LICENSE"))?;
    fs::write(folder.join("SHA256SUMS"), checksums(&folder)?)?;

    if dist.exists() {
        fs::remove_dir_all(&dist)?;
    }
    fs::rename(&folder, &dist)?;
    eprintln!("Wrote {}", dist.display());
    Ok(())
}

/// In the form that `sha256sum --check` reads.
fn checksums(folder: &Path) -> Result<String> {
    let mut names = fs::read_dir(folder)?.map(|file| Ok(file?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    let line = |name: &std::ffi::OsString| {
        Ok(format!("{}  {}\n", hex::encode(Sha256::digest(fs::read(folder.join(name))?)), name.display()))
    };
    names.iter().map(line).collect()
}
