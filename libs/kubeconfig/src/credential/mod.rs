//! What proves who the user is, and when to get it again.

mod exec;
mod gcp;
mod oidc;

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use gatefold_net::tls;
use http::HeaderValue;
use rustls::sign::CertifiedKey;

use crate::config::{
    Target,
    file::{self, User, is_set},
};

/// Tokens and certificates in files are rotated by other programs.
const REREAD_FILES_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub certificate: Option<Arc<CertifiedKey>>,
    pub renew_at: Option<SystemTime>,
    /// Whether it is of no use after `renew_at`. One from a file still serves while the file cannot be read.
    pub expires: bool,
}

impl Credential {
    /// Blocks, for as long as a credential plugin takes to log the user in.
    pub fn obtain(target: &Target) -> Result<Self> {
        let user = &target.user;
        let has_files = is_set(&user.token_file) || is_set(&user.client_certificate);
        let own = Self {
            authorization: authorization(user)?,
            certificate: certificate(user)?,
            renew_at: has_files.then(|| SystemTime::now() + REREAD_FILES_AFTER),
            expires: false,
        };
        if own.authorization.is_some() {
            return Ok(own);
        }
        match (&user.exec, &user.auth_provider) {
            (Some(plugin), _) if own.certificate.is_none() => {
                let answer = exec::run(plugin, &target.cluster)
                    .with_context(|| format!("the credential plugin {}", plugin.command.display()))?;
                let pair = [&answer.client_certificate_data, &answer.client_key_data].map(String::as_bytes);
                Ok(Self {
                    authorization: (!answer.token.is_empty()).then(|| bearer(&answer.token)).transpose()?,
                    certificate: (!pair[0].is_empty()).then(|| identity(pair[0], pair[1])).transpose()?,
                    renew_at: answer.expiry()?,
                    expires: true,
                })
            }
            (_, Some(provider)) if provider.name == "gcp" => {
                Ok(Self { authorization: Some(bearer(&gcp::token(&provider.config)?)?), ..own })
            }
            (_, Some(provider)) => {
                let name = &provider.name;
                ensure!(name == "oidc", "kubectl has no auth-provider {name:?}; use the cloud's credential plugin");
                let (token, expiry) = oidc::token(target)?;
                Ok(Self { authorization: Some(bearer(&token)?), renew_at: Some(expiry), expires: true, ..own })
            }
            _ => Ok(own),
        }
    }

    pub fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|time| time <= SystemTime::now())
    }
}

fn authorization(user: &User) -> Result<Option<HeaderValue>> {
    let mut token = user.token.clone();
    if is_set(&user.token_file) {
        // The name is not printed: it may be the token itself, and a token can look like any name.
        match fs::read(&user.token_file).context("cannot read the tokenFile") {
            Ok(bytes) if !bytes.trim_ascii().is_empty() => token = String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) if token.is_empty() => return Err(error),
            _ => ensure!(!token.is_empty(), "the tokenFile {} is empty", user.token_file.display()),
        }
    }
    let has_login = !user.username.is_empty() && !user.password.is_empty();
    ensure!(token.is_empty() || !has_login, "the user has both a token and a username; keep one");
    if !token.is_empty() {
        return bearer(&token).map(Some);
    }
    (!user.username.is_empty()).then(|| basic(user.username.as_bytes(), user.password.as_bytes())).transpose()
}

fn certificate(user: &User) -> Result<Option<Arc<CertifiedKey>>> {
    let Some(chain) = file::contents("client-certificate", &user.client_certificate_data, &user.client_certificate)?
    else {
        return Ok(None);
    };
    let key = file::contents("client-key", &user.client_key_data, &user.client_key)?;
    identity(&chain, &key.context("a client-certificate needs its client-key")?).map(Some)
}

fn identity(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>> {
    tls::client_identity(chain, key).map(Arc::new).map_err(|problem| anyhow!(problem))
}

fn bearer(token: &str) -> Result<HeaderValue> {
    secret_header(&format!("Bearer {}", token.trim()))
}

pub fn basic(username: &[u8], password: &[u8]) -> Result<HeaderValue> {
    secret_header(&format!("Basic {}", BASE64_STANDARD.encode([username, b":", password].concat())))
}

fn secret_header(text: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::from_str(text).map_err(|_| anyhow!("the token has a control character"))?;
    header.set_sensitive(true);
    Ok(header)
}
