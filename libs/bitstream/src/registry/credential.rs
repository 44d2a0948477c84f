//! Registry logins, and Docker's file of them.

use std::{collections::BTreeMap, fmt};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde::Deserialize;

use super::{Error, reference::canonical_host};

#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Some registries take a token as the username.
        f.write_str("Credential(redacted)")
    }
}

#[derive(Deserialize)]
struct Config {
    auths: Option<BTreeMap<String, Login>>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

impl Credential {
    /// By Docker's convention, this username marks the password as an OAuth 2 refresh token.
    pub(super) const REFRESH_TOKEN: &str = "<token>";

    /// Finds the login for `registry` in a `config.json`, or in a Secret of type `kubernetes.io/dockerconfigjson`.
    ///
    /// A key's scheme and path are ignored, and `*` stands for one label of the host. The closest key wins.
    pub fn from_docker_config(json: &[u8], registry: &str) -> Result<Option<Self>, Error> {
        // The parser's own message could quote a password.
        let config: Config = serde_json::from_slice(json).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            Error::Invalid(format!("the Docker configuration is malformed at line {line}, column {column}"))
        })?;
        let mut logins: Vec<_> = config.auths.into_iter().flatten().filter(|(key, _)| covers(key, registry)).collect();
        logins.sort_by_key(|(key, _)| (key != registry, key.contains('*')));
        logins.into_iter().find_map(|(_, login)| login.credential(registry).transpose()).transpose()
    }

    pub(super) fn basic(&self) -> String {
        format!("Basic {}", BASE64.encode(format!("{}:{}", self.username, self.password)))
    }
}

impl Login {
    /// Docker leaves an empty entry for a login that a credential helper holds.
    fn credential(self, registry: &str) -> Result<Option<Credential>, Error> {
        let set = |value: Option<String>| value.filter(|value| !value.is_empty());
        if let Some(password) = set(self.identitytoken) {
            return Ok(Some(Credential { username: Credential::REFRESH_TOKEN.into(), password }));
        }
        let Some(auth) = set(self.auth) else {
            let password = self.password.unwrap_or_default();
            return Ok(set(self.username).map(|username| Credential { username, password }));
        };
        let decoded = BASE64.decode(auth.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        match decoded.as_deref().and_then(|text| text.split_once(':')) {
            Some((username, password)) => Ok(Some(Credential { username: username.into(), password: password.into() })),
            None => Err(Error::Invalid(format!(
                "in the Docker configuration, \"auth\" for {registry} is not the base64 of username:password"
            ))),
        }
    }
}

fn covers(key: &str, registry: &str) -> bool {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest).to_ascii_lowercase();
    let host = key.split_once('/').map_or(&*key, |(host, _)| host);
    let [pattern, labels] = [host, registry].map(|host| canonical_host(host).split('.').collect::<Vec<_>>());
    pattern.len() == labels.len() && pattern.iter().zip(labels).all(|(want, label)| *want == "*" || *want == label)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn find(auths: Value, registry: &str) -> Result<Option<(String, String)>, Error> {
        let found = Credential::from_docker_config(json!({"auths": auths}).to_string().as_bytes(), registry)?;
        Ok(found.map(|credential| (credential.username, credential.password)))
    }

    #[test]
    fn a_login_serves_its_own_registry_only() {
        for (key, registry, serves) in [
            ("r.example", "r.example", true),
            ("https://R.example/v2/", "r.example", true),
            ("https://index.docker.io/v1/", "docker.io", true),
            ("*.example", "r.example", true),
            ("*.example", "a.r.example", false),
            ("r.example", "r.example:5000", false),
            ("r.example", "r.example.test", false),
        ] {
            let found = find(json!({key: {"auth": BASE64.encode("me:pass:word")}}), registry).unwrap();
            assert_eq!(found, serves.then(|| ("me".into(), "pass:word".into())), "{key} for {registry}");
        }
    }

    #[test]
    fn the_closest_entry_that_holds_a_login_wins() {
        let auths = json!({
            "*.example": {"username": "any"},
            "https://r.example": {"username": "me", "password": "secret"},
            "r.example": {},
        });
        assert_eq!(find(auths, "r.example").unwrap(), Some(("me".into(), "secret".into())));
    }

    #[test]
    fn neither_errors_nor_debug_output_show_a_secret() {
        for login in [json!("hunter2"), json!({"auth": "hunter2"})] {
            let error = find(json!({"r.example": login}), "r.example").unwrap_err();
            assert!(error.reason() == "Invalid" && !error.to_string().contains("hunter2"), "{error}");
        }
        let credential = Credential { username: "hunter2".into(), password: "hunter2".into() };
        assert!(!format!("{credential:?}").contains("hunter2"));
    }
}
