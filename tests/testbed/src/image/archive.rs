//! Image archives. `cargo xtask dist` compiles this file too, so that it ships what the tests run.

use std::{collections::BTreeSet, fs, io, path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

/// Each has an image of its own.
pub const PARTS: [&str; 3] = ["controller", "webhook", "agent"];

/// An image of one layer.
pub struct Image {
    name: String,
    entrypoint: Vec<String>,
    layer: Builder<Vec<u8>>,
    libraries: BTreeSet<String>,
}

impl Image {
    pub fn new(name: &str, entrypoint: &[&str]) -> Self {
        let entrypoint = entrypoint.iter().map(|&word| word.to_owned()).collect();
        Self { name: name.to_owned(), entrypoint, layer: Builder::new(Vec::new()), libraries: BTreeSet::new() }
    }

    /// One of Gatefold's [`PARTS`], from a folder of binaries. deploy/Dockerfile describes the same.
    pub fn gatefold(part: &str, tag: &str, binaries: &Path) -> Result<Self> {
        let daemon = format!("gatefold-{part}");
        let image = Self::new(&format!("gatefold/{part}:{tag}"), &[&format!("/usr/local/bin/{daemon}")]);
        let mut programs = [&*daemon].into_iter().chain((part == "agent").then_some("kubectl-fpga"));
        programs.try_fold(image, |image, name| image.program(&format!("/usr/local/bin/{name}"), &binaries.join(name)))
    }

    pub fn file(mut self, path: &str, mode: u32, contents: &[u8]) -> Result<Self> {
        append(&mut self.layer, path.trim_start_matches('/'), mode, contents)?;
        Ok(self)
    }

    pub fn link(mut self, path: &str, target: &str) -> Result<Self> {
        self.layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), path.trim_start_matches('/'), target)?;
        Ok(self)
    }

    /// Adds one of the host's programs, with the shared libraries that it needs.
    pub fn program(mut self, path: &str, source: &Path) -> Result<Self> {
        // For a static program, ldd names no path.
        let listing = Command::new("ldd").arg(source).output().context("cannot run ldd")?.stdout;
        for library in String::from_utf8_lossy(&listing).split_whitespace().filter(|word| word.starts_with('/')) {
            if self.libraries.insert(library.to_owned()) {
                self = self.file(library, 0o755, &fs::read(library)?)?;
            }
        }
        self.file(path, 0o755, &fs::read(source).with_context(|| format!("cannot read {}", source.display()))?)
    }

    /// Writes the archive that `docker save` would.
    pub fn save(self, path: &Path) -> Result<()> {
        let layer = self.layer.into_inner()?;
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(Sha256::digest(&layer)))]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"]}]);
        let mut archive = Builder::new(fs::File::create(path)?);
        append(&mut archive, "layer.tar", 0o644, &layer)?;
        append(&mut archive, "config.json", 0o644, config.to_string().as_bytes())?;
        append(&mut archive, "manifest.json", 0o644, manifest.to_string().as_bytes())?;
        Ok(archive.finish()?)
    }
}

fn append(archive: &mut Builder<impl io::Write>, path: &str, mode: u32, contents: &[u8]) -> io::Result<()> {
    archive.append_data(&mut header(EntryType::Regular, mode, contents.len()), path, contents)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
