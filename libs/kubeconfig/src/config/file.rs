//! The contents of a kubeconfig. As in client-go, an empty or null field is one that is not set.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    path::{self, Component, Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Kubeconfig {
    pub current_context: String,
    clusters: Vec<NamedCluster>,
    users: Vec<NamedUser>,
    contexts: Vec<NamedContext>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedCluster {
    name: String,
    cluster: Cluster,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedUser {
    name: String,
    user: User,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedContext {
    name: String,
    context: Context,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct NamedExtension {
    pub name: String,
    pub extension: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Context {
    pub cluster: String,
    pub user: String,
    pub namespace: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: String,
    pub tls_server_name: String,
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: PathBuf,
    pub certificate_authority_data: String,
    pub proxy_url: String,
    pub disable_compression: bool,
    pub extensions: Vec<NamedExtension>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub client_certificate: PathBuf,
    pub client_certificate_data: String,
    pub client_key: PathBuf,
    pub client_key_data: String,
    pub token: String,
    #[serde(rename = "tokenFile")]
    pub token_file: PathBuf,
    pub username: String,
    pub password: String,
    #[serde(rename = "as")]
    pub as_user: String,
    pub as_uid: String,
    pub as_groups: Vec<String>,
    pub as_user_extra: BTreeMap<String, Vec<String>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<Exec>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct AuthProvider {
    pub name: String,
    pub config: BTreeMap<String, String>,
}

/// A credential plugin.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exec {
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<Variable>,
    pub api_version: String,
    pub install_hint: String,
    pub provide_cluster_info: bool,
    pub interactive_mode: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

impl Kubeconfig {
    /// Merges the files that exist. The first to have a name, or a current context, decides it.
    pub fn read_all(paths: &[PathBuf]) -> Result<Self> {
        let mut merged = Self::default();
        for path in paths {
            let file = Self::read(path)
                .with_context(|| format!("cannot use the kubeconfig {}", show(std::slice::from_ref(path), paths)))?;
            if merged.current_context.is_empty() {
                merged.current_context = file.current_context;
            }
            merged.clusters.extend(file.clusters);
            merged.users.extend(file.users);
            merged.contexts.extend(file.contexts);
        }
        Ok(merged)
    }

    fn read(path: &Path) -> Result<Self> {
        let mut file: Self = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            bytes => parse(&bytes?)?,
        };
        file.resolve_paths(path::absolute(path)?.parent().unwrap_or(path));
        Ok(file)
    }

    /// A path is relative to the file that has it. A command without a slash is looked up on `PATH`.
    fn resolve_paths(&mut self, folder: &Path) {
        let mut paths = Vec::from_iter(self.clusters.iter_mut().map(|entry| &mut entry.cluster.certificate_authority));
        for NamedUser { user, .. } in &mut self.users {
            paths.extend([&mut user.client_certificate, &mut user.client_key, &mut user.token_file]);
            let command = user.exec.as_mut().map(|exec| &mut exec.command);
            paths.extend(command.filter(|command| command.components().count() > 1));
        }
        for path in paths.into_iter().filter(|path| is_set(path) && path.is_relative()) {
            *path = clean(&folder.join(&path));
        }
    }

    pub fn context(&self, name: &str) -> Option<Context> {
        self.contexts.iter().find(|entry| entry.name == name).map(|entry| entry.context.clone())
    }

    pub fn cluster(&self, name: &str) -> Option<Cluster> {
        self.clusters.iter().find(|entry| entry.name == name).map(|entry| entry.cluster.clone())
    }

    pub fn user(&self, name: &str) -> Option<User> {
        self.users.iter().find(|entry| entry.name == name).map(|entry| entry.user.clone())
    }
}

/// Takes `..` out of an absolute path as Go does: by its text, even after a symbolic link.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(cleaned.pop()),
            other => cleaned.push(other),
        }
    }
    cleaned
}

pub fn is_set(path: &Path) -> bool {
    !path.as_os_str().is_empty()
}

/// What `field` holds, either as base64 in its `-data` form or as a file.
pub fn contents(field: &str, data: &str, file: &Path) -> Result<Option<Vec<u8>>> {
    if !data.is_empty() {
        let data = String::from_iter(data.split_whitespace());
        return BASE64_STANDARD.decode(data).map(Some).map_err(|_| anyhow!("{field}-data is not base64"));
    }
    is_set(file).then(|| read(field, file)).transpose()
}

fn read(field: &str, file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| match is_pasted(file) {
        true => format!("{field} must name a file, and holds a file's contents"),
        false => format!("cannot read the {field} {}", file.display()),
    })
}

/// Whether a key or a kubeconfig, plain or in base64, stands where its file's name belongs. It must not be printed.
fn is_pasted(path: &Path) -> bool {
    const MARKS: [&str; 5] = ["\n", "{\"", "-----BEGIN", "LS0tLS1CRUdJTi", "YXBpVmVyc2lvbj"];
    let name = path.to_string_lossy();
    name.starts_with("eyJ") || MARKS.iter().any(|mark| name.contains(mark))
}

/// The kubeconfigs `wanted`, for a message. Contents in `KUBECONFIG` are split at their colons, so `all` decide.
pub fn show(wanted: &[PathBuf], all: &[PathBuf]) -> String {
    if all.iter().any(|path| is_pasted(path)) {
        return "that was given, which must be a file's name and is its contents".to_owned();
    }
    Vec::from_iter(wanted.iter().map(|path| path.display().to_string())).join(", ")
}

/// Reads the first document of YAML or JSON. An error gives only a place, since the parsers' messages quote values.
pub fn parse<T: DeserializeOwned + Default>(bytes: &[u8]) -> Result<T> {
    let text = gatefold_text::decode(bytes).or_else(|error| match bytes.contains(&0) {
        true => Err(error),
        false => Ok(String::from_utf8_lossy(bytes).into_owned()),
    })?;
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let read = |text: &str| serde_saphyr::from_multiple_with_options(text, options.clone());
    let place = |error: &serde_saphyr::Error| error.location().map(|place| (place.line(), place.column()));
    let documents: Vec<Value> = gatefold_text::parse_with_lone_dashes(&text, read, place).map_err(|error| {
        let line = place(&error).map_or(1, |(line, _)| line);
        anyhow!("line {line} is not valid YAML or JSON{}", gatefold_text::hint(&text, line))
    })?;
    let Some(mut document) = documents.into_iter().next() else { return Ok(T::default()) };
    remove_nulls(&mut document);
    serde_path_to_error::deserialize(document).map_err(|error| match error.path().iter().next() {
        Some(_) => anyhow!("{} has the wrong type", error.path()),
        None => anyhow!("it holds no object"),
    })
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
