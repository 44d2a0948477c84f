//! A shell in which to type the manual's commands as they are printed.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{Testbed, checkout, process};

/// The one thing that is added to the commands: where the simulated cards are.
const HELM_WITH_SIMULATOR: &str = r#"helm() { command helm "$@" --set "agent.hostRoot=$SIMULATOR"; }"#;

/// Has a checkout's `deploy`, the plugin, and a kubeconfig for the test's namespace.
pub struct Reader<'a> {
    bed: &'a Testbed,
    home: PathBuf,
    kubeconfig: String,
}

impl<'a> Reader<'a> {
    pub fn new(bed: &'a Testbed) -> Result<Self> {
        let kubeconfig = bed.sandbox.write("reader/kubeconfig", fs::read(&bed.kube.kubeconfig)?)?;
        let reader = Self { bed, home: bed.sandbox.folder.join("reader"), kubeconfig };
        std::os::unix::fs::symlink(checkout("deploy"), reader.home.join("deploy"))?;
        reader.run(&format!("kubectl config set-context --current --namespace={}", bed.kube.namespace))?;
        Ok(reader)
    }

    pub fn save(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.home.join(name), content)?)
    }

    pub fn run(&self, commands: &str) -> Result<String> {
        let path = format!("{}:{}", env::current_exe()?.with_file_name("").display(), env::var("PATH")?);
        let mut shell = process::command("sh")?;
        shell.current_dir(&self.home).env("HOME", &self.home).env("PATH", path).env("KUBECONFIG", &self.kubeconfig);
        shell.env("SIMULATOR", self.bed.cards()?.root()).args(["-ec", &format!("{HELM_WITH_SIMULATOR}\n{commands}")]);
        process::output(&mut shell, "").with_context(|| commands.to_owned())
    }
}

/// The bodies of a page's fenced blocks in one language.
pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    let fenced = page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.filter(move |(own, _)| *own == language).map(|(_, body)| body)
}
