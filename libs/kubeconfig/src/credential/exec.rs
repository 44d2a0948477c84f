//! Runs a credential plugin, such as `aws eks get-token` or kubelogin.

use std::{
    io::{self, ErrorKind, IsTerminal},
    process::{Command, Stdio},
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::file::{self, Cluster, Exec};

const CLUSTER_EXTENSION: &str = "client.authentication.k8s.io/exec";

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExecCredential {
    status: Answer,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    pub token: String,
    /// PEM, as is the key.
    pub client_certificate_data: String,
    pub client_key_data: String,
    expiration_timestamp: String,
}

impl Answer {
    pub fn expiry(&self) -> Result<Option<SystemTime>> {
        // The last day of 9999 stands for "never", and is past what a `Timestamp` holds.
        if self.expiration_timestamp.is_empty() || self.expiration_timestamp.starts_with("9999-") {
            return Ok(None);
        }
        let time = self.expiration_timestamp.parse::<Timestamp>().ok();
        Ok(Some(time.context("the credential plugin's expirationTimestamp is not a time of RFC 3339")?.into()))
    }
}

pub fn run(plugin: &Exec, cluster: &Cluster) -> Result<Answer> {
    let is_interactive = plugin.interactive_mode != "Never" && io::stdin().is_terminal();
    ensure!(is_interactive || plugin.interactive_mode != "Always", "it needs a terminal as standard input");
    let mut request =
        json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
    if plugin.provide_cluster_info {
        request["spec"]["cluster"] = describe(cluster)?;
    }
    let output = Command::new(&plugin.command)
        .args(&plugin.args)
        .envs(plugin.env.iter().map(|variable| (&variable.name, &variable.value)))
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stderr(Stdio::inherit())
        .output();
    let output = match output {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let hint = Vec::from_iter(plugin.install_hint.split_whitespace()).join(" ");
            bail!("it is not installed{}{hint}", if hint.is_empty() { "" } else { ". " })
        }
        output => output.context("it cannot be started")?,
    };
    ensure!(output.status.success(), "it failed with {}", output.status);
    let answer = file::parse::<ExecCredential>(&output.stdout).context("its answer is no ExecCredential")?.status;
    ensure!(!answer.token.is_empty() || !answer.client_certificate_data.is_empty(), "it gave no token or certificate");
    Ok(answer)
}

/// Leaves out what is not set.
fn describe(cluster: &Cluster) -> Result<Value> {
    let ca =
        file::contents("certificate-authority", &cluster.certificate_authority_data, &cluster.certificate_authority)?;
    let extension = cluster.extensions.iter().find(|entry| entry.name == CLUSTER_EXTENSION);
    let fields = [
        ("server", json!(cluster.server)),
        ("tls-server-name", json!(cluster.tls_server_name)),
        ("insecure-skip-tls-verify", json!(cluster.insecure_skip_tls_verify)),
        ("certificate-authority-data", json!(BASE64_STANDARD.encode(ca.unwrap_or_default()))),
        ("proxy-url", json!(cluster.proxy_url)),
        ("disable-compression", json!(cluster.disable_compression)),
        ("config", json!(extension.map(|entry| &entry.extension))),
    ];
    Ok(fields.into_iter().filter(|(_, value)| *value != "" && *value != false).collect())
}
