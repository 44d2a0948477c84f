//! kubectl's `oidc` auth-provider, which keeps its tokens in the kubeconfig.

use std::{
    env,
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::Value;
use url::{Position, Url};

use crate::config::{
    Target,
    file::{Kubeconfig, User},
};

/// As in client-go, a token counts as expired this much early.
const MARGIN: Duration = Duration::from_secs(10);

/// The ID token, and when to stop using it.
pub fn token(target: &Target) -> Result<(String, SystemTime)> {
    if let Some(token) = unexpired(&target.user) {
        return Ok(token);
    }
    // An issuer may take each refresh token only once, so the new one must be written back, under kubectl's own lock.
    // kubectl does that before any request. Its messages can quote the issuer's answer, so they are not passed on.
    Command::new("kubectl")
        .args(["get", "--raw=/version", "--request-timeout=30s", &format!("--user={}", target.user_name)])
        .args([format!("--context={}", target.context_name), format!("--cluster={}", target.cluster_name)])
        .arg(format!("--server={}", without_login(&target.cluster.server)?))
        .arg(format!("--tls-server-name={}", target.cluster.tls_server_name))
        .env("KUBECONFIG", env::join_paths(&target.files)?)
        .stdin(Stdio::null())
        .output()
        .context("the OIDC token has expired, and kubectl, which renews it, cannot be run")?;
    let user = Kubeconfig::read_all(&target.files)?.user(&target.user_name).unwrap_or_default();
    unexpired(&user).context("the OIDC token has expired, and kubectl could not renew it; log in again")
}

/// Other users of the machine can read a command line.
fn without_login(server: &str) -> Result<String> {
    let url = Url::parse(server)?;
    Ok(format!("{}://{}", url.scheme(), &url[Position::BeforeHost..]))
}

fn unexpired(user: &User) -> Option<(String, SystemTime)> {
    let token = user.auth_provider.as_ref()?.config.get("id-token")?;
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    let lifetime = Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?.checked_sub(MARGIN)?;
    let expiry = SystemTime::UNIX_EPOCH.checked_add(lifetime)?;
    (expiry > SystemTime::now()).then(|| (token.clone(), expiry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_server_is_named_to_kubectl_without_its_login() {
        assert_eq!(without_login("https://ann:a%2Fb@k8s.test:6443/c-1").unwrap(), "https://k8s.test:6443/c-1");
    }
}
