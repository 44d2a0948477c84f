//! Short-lived logins from kubelet's credential provider plugins, which are run as kubelet runs them.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use gatefold_bitstream::registry::{Credential, Reference, pattern};
use gatefold_model::excerpt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    time::{Instant, timeout},
};
use tracing::warn;

use crate::{api::pull_secrets::Failure, fair::Shares};

/// Shorter than kubelet's minute, since a node waits 30 s to be told where a file is.
const TIMEOUT: Duration = Duration::from_secs(20);
/// A longer time that a plugin names is cut to this.
const MAX_CACHE_DURATION: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Default)]
pub struct Providers(Vec<Provider>);

#[derive(Deserialize)]
struct ConfigFile {
    kind: String,
    providers: Vec<Config>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    name: String,
    match_images: Vec<String>,
    default_cache_duration: String,
    api_version: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    token_attributes: Option<TokenAttributes>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenAttributes {
    #[serde(default)]
    require_service_account: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    cache_key_type: KeyType,
    cache_duration: Option<String>,
    auth: Option<Logins>,
}

/// By the images that each is for.
type Logins = BTreeMap<String, Login>;

#[derive(Clone, Deserialize)]
struct Login {
    #[serde(default)]
    username: String,
    #[serde(default)]
    password: String,
}

#[derive(Clone, Copy, Deserialize)]
enum KeyType {
    Image,
    Registry,
    Global,
}

struct Provider {
    config: Config,
    program: PathBuf,
    default_cache_duration: Duration,
    /// Each until it expires.
    cache: Mutex<HashMap<String, (Instant, Logins)>>,
    /// By namespace, held while the program runs. So many requests start it once, and a run that hangs stalls no neighbour.
    turns: Shares,
}

impl Providers {
    pub fn read(file: &Path, programs: &Path) -> Result<Self> {
        let text = gatefold_text::decode(&std::fs::read(file)?)?;
        // The parser's own message quotes the lines around a mistake, and `env` may hold a secret.
        let malformed = |error: serde_saphyr::Error| anyhow!("{}", error.without_snippet());
        let file: ConfigFile = serde_saphyr::from_str(&text).map_err(malformed)?;
        ensure!(file.kind == "CredentialProviderConfig", "its kind is not CredentialProviderConfig");
        let provider = |config: Config| {
            let context = format!("provider {}", excerpt(&config.name));
            Provider::new(config, programs).context(context)
        };
        file.providers.into_iter().map(provider).collect::<Result<_>>().map(Self)
    }

    /// The first provider that is for the image and has a login for it decides.
    pub async fn login(&self, namespace: &str, reference: &Reference) -> Result<Option<Credential>, Failure> {
        let fit = |key: &str| pattern::fit(key, reference).filter(|fit| fit.path.is_some());
        for provider in self.0.iter().filter(|it| it.config.match_images.iter().any(|key| fit(key).is_some())) {
            let name = &provider.config.name;
            let logins = timeout(TIMEOUT, provider.logins(namespace, reference)).await;
            let logins = logins.unwrap_or_else(|_| Err(anyhow!("it took over {TIMEOUT:?}"))).map_err(|error| {
                warn!(provider = name, error = format!("{error:#}"), "a credential provider has failed");
                Failure::new(
                    "Unauthorized",
                    format!("the credential provider {name} has failed; see the controller's log"),
                )
            })?;
            let fitting = logins.into_iter().filter_map(|(key, login)| Some((fit(&key)?, login)));
            if let Some((_, Login { username, password })) = fitting.max_by_key(|(fit, _)| *fit) {
                return Ok(Some(Credential { username, password }));
            }
        }
        Ok(None)
    }
}

impl Provider {
    fn new(config: Config, programs: &Path) -> Result<Self> {
        ensure!(!config.name.contains('/'), "a provider is named without a path");
        let needs_pod = config.token_attributes.as_ref().is_some_and(|it| it.require_service_account);
        ensure!(!needs_pod, "it requires a pod's service account, and a Bitstream has none");
        let program = programs.join(&config.name);
        ensure!(program.is_file(), "there is no program {}", program.display());
        let default_cache_duration = duration(&config.default_cache_duration).context("defaultCacheDuration")?;
        Ok(Self { config, program, default_cache_duration, cache: Mutex::default(), turns: Shares::default() })
    }

    async fn logins(&self, namespace: &str, reference: &Reference) -> Result<Logins> {
        let image = format!("{}/{}", reference.registry(), reference.repository());
        let key = |key_type| match key_type {
            KeyType::Image => &*image,
            KeyType::Registry => reference.registry(),
            KeyType::Global => "",
        };
        let cached = || {
            let mut cache = self.cache.lock();
            cache.retain(|_, (expiry, _)| Instant::now() < *expiry);
            let key_types = [KeyType::Image, KeyType::Registry, KeyType::Global];
            key_types.into_iter().find_map(|key_type| Some(cache.get(key(key_type))?.1.clone()))
        };
        if let Some(logins) = cached() {
            return Ok(logins);
        }
        let _turn = self.turns.acquire(namespace, 1).await;
        if let Some(logins) = cached() {
            return Ok(logins);
        }
        let Response { cache_key_type, cache_duration, auth } = self.run(&image).await?;
        let lifetime = cache_duration.as_deref().map_or(Ok(self.default_cache_duration), duration)?;
        let logins = auth.unwrap_or_default();
        self.cache.lock().insert(key(cache_key_type).to_owned(), (Instant::now() + lifetime, logins.clone()));
        Ok(logins)
    }

    async fn run(&self, image: &str) -> Result<Response> {
        let Config { api_version, args, env, .. } = &self.config;
        let mut command = Command::new(&self.program);
        command.args(args.iter().flatten()).envs(env.iter().flatten().map(|it| (&it.name, &it.value)));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            let request = json!({"apiVersion": api_version, "kind": "CredentialProviderRequest", "image": image});
            // A plugin that exits without reading says why through its status.
            let _ = stdin.write_all(format!("{request}\n").as_bytes()).await;
        }
        let output = child.wait_with_output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}: {}",
            output.status,
            excerpt(complaint.lines().last().unwrap_or_default())
        );
        // The parser's own message could quote a password.
        serde_json::from_slice(&output.stdout).map_err(|_| anyhow!("its answer is not a CredentialProviderResponse"))
    }
}

fn duration(text: &str) -> Result<Duration> {
    Ok(humantime::parse_duration(text)?.min(MAX_CACHE_DURATION))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_run_that_hangs_holds_up_only_its_own_namespace() {
        let answer = json!({"cacheKeyType": "Image", "auth": {"r.example": {"username": "ann"}}});
        let config = json!({
            "name": "sh",
            "args": ["-c", format!("grep -q hangs && exec sleep 60; echo '{answer}'")],
            "matchImages": ["r.example"],
            "defaultCacheDuration": "1h",
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        });
        let provider = Provider::new(serde_json::from_value(config).unwrap(), Path::new("/bin")).unwrap();
        let providers = Providers(vec![provider]);
        let [hangs, works] = ["r.example/hangs:1", "r.example/works:1"].map(|image| image.parse().unwrap());
        let mut slow = pin!(providers.login("slow", &hangs));
        assert!((&mut slow).now_or_never().is_none());
        assert!(providers.0[0].turns.acquire("slow", 1).now_or_never().is_none(), "a second run need not wait");
        tokio::select! {
            _ = slow => panic!("the neighbour has waited for this run"),
            login = providers.login("neighbour", &works) => assert_eq!(login.unwrap().unwrap().username, "ann"),
        }
    }
}
