//! What the administrator has settled for all registries: a CA bundle, mirrors and credential providers.

mod providers;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use gatefold_bitstream::registry::{self, Access, Credential, Mirror, Reference, Registry, Throttle};
use gatefold_crds::{Bitstream, RegistryAccess};
use kube::ResourceExt;

use self::providers::Providers;
use super::{
    pull_secrets::{Failure, Secrets},
    server::ApiServer,
};

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "registry_settings")]
pub struct Settings {
    /// PEM certificates that the controller and the nodes trust for every registry. Read at each use
    #[arg(long, env = "GATEFOLD_REGISTRY_CA_FILE", value_name = "FILE")]
    registry_ca_file: Option<PathBuf>,

    /// Ask TO first for what is below FROM, as in docker.io=mirror.example/hub. Repeatable
    #[arg(long, env = "GATEFOLD_REGISTRY_MIRROR", value_name = "FROM=TO", value_delimiter = ',')]
    registry_mirror: Vec<Mirror>,

    /// A CredentialProviderConfig, as kubelet takes it
    #[arg(long, env = "GATEFOLD_CREDENTIAL_PROVIDER_CONFIG", value_name = "FILE")]
    #[arg(requires_all = ["credential_provider_bin_dir", "credential_provider_namespace"])]
    credential_provider_config: Option<PathBuf>,

    /// Holds the programs that it names
    #[arg(long, env = "GATEFOLD_CREDENTIAL_PROVIDER_BIN_DIR", value_name = "DIR")]
    credential_provider_bin_dir: Option<PathBuf>,

    /// A namespace whose Bitstreams may use the providers' logins, or * for all. Repeatable
    #[arg(long, env = "GATEFOLD_CREDENTIAL_PROVIDER_NAMESPACE", value_name = "NAME", value_delimiter = ',')]
    credential_provider_namespace: Vec<String>,
}

/// One registry that may have an artifact.
pub struct Place {
    pub reference: Reference,
    pub access: Access,
}

#[derive(Clone, Default)]
pub struct Registries {
    settings: Arc<Settings>,
    providers: Arc<Providers>,
    throttle: Throttle,
}

impl Registries {
    pub fn new(settings: Settings) -> Result<Self> {
        if let Some(file) = &settings.registry_ca_file {
            let check =
                || anyhow::Ok(Registry::new(Access { ca_pem: Some(std::fs::read(file)?), ..Access::default() })?);
            check().with_context(|| format!("cannot use {}", file.display()))?;
        }
        let providers =
            match settings.credential_provider_config.as_ref().zip(settings.credential_provider_bin_dir.as_ref()) {
                Some((file, programs)) => {
                    Providers::read(file, programs).with_context(|| format!("cannot use {}", file.display()))?
                }
                None => Providers::default(),
            };
        Ok(Self { settings: Arc::new(settings), providers: Arc::new(providers), throttle: Throttle::default() })
    }

    pub fn connect(&self, place: &Place) -> Result<Registry, registry::Error> {
        Ok(Registry::new(place.access.clone())?.throttled_by(self.throttle.clone()))
    }

    /// Where to ask for one of a `Bitstream`'s artifacts: its mirrors, and then its own registry.
    pub async fn places(
        &self,
        server: &ApiServer,
        bitstream: &Bitstream,
        settings: &RegistryAccess,
        reference: &Reference,
    ) -> Result<Vec<Place>, Failure> {
        let namespace = bitstream.namespace().unwrap_or_default();
        let secrets = Secrets::read(server, &namespace, settings).await?;
        let bundle = self.bundle().await?;
        let mut places = Vec::new();
        for mirror in &self.settings.registry_mirror {
            let Some(reference) = mirror.of(reference) else { continue };
            // A mirror that wants a login and gets none is passed over like any other that fails.
            let credential = match secrets.login(&reference).ok().flatten() {
                // No login goes out in the clear unless its owner has allowed that.
                own if mirror.plain_http => own.filter(|_| settings.plain_http),
                Some(own) => Some(own),
                None => self.provided_login(&namespace, &reference).await.ok().flatten(),
            };
            let access = Access { credential, ca_pem: bundle.clone(), plain_http: mirror.plain_http };
            places.push(Place { reference, access });
        }
        // A tenant that turns TLS off, or names a CA of its own, could have the cluster's login sent to an impostor.
        let may_borrow = !settings.plain_http && secrets.ca_pem.is_none();
        let credential = match secrets.login(reference) {
            Ok(None) if may_borrow => self.provided_login(&namespace, reference).await,
            own => own,
        };
        // A site that reaches only its mirrors has no login for the registry itself.
        let credential = if places.is_empty() { credential? } else { credential.ok().flatten() };
        let ca_pem = [bundle, secrets.ca_pem].into_iter().flatten().reduce(|a, b| [a, b].join(&b'\n'));
        let access = Access { credential, ca_pem, plain_http: settings.plain_http };
        places.push(Place { reference: reference.clone(), access });
        Ok(places)
    }

    async fn bundle(&self) -> Result<Option<Vec<u8>>, Failure> {
        let Some(file) = &self.settings.registry_ca_file else { return Ok(None) };
        let unreadable = |error| Failure::new("Storage", format!("the controller cannot read its CA bundle: {error}"));
        tokio::fs::read(file).await.map(Some).map_err(unreadable)
    }

    async fn provided_login(&self, namespace: &str, reference: &Reference) -> Result<Option<Credential>, Failure> {
        let is_allowed = self.settings.credential_provider_namespace.iter().any(|it| it == namespace || it == "*");
        if is_allowed { self.providers.login(namespace, reference).await } else { Ok(None) }
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde_json::json;

    use super::*;
    use crate::api::scripted::Script;

    #[tokio::test]
    async fn a_login_goes_to_a_mirror_without_tls_only_if_its_owner_allows_that() {
        let mirrors = ["r.example=http://plain.example", "r.example=secure.example"];
        let registry_mirror = mirrors.map(|mirror| mirror.parse().unwrap()).into();
        let registries = Registries::new(Settings { registry_mirror, ..Settings::default() }).unwrap();
        let login = json!({"username": "ann", "password": "secret"});
        let logins = json!({"auths": {"plain.example": login, "secure.example": login, "r.example": login}});
        let secret = json!({"data": {".dockerconfigjson": BASE64_STANDARD.encode(logins.to_string())}});

        for (plain_http, expected) in [(false, [false, true, true]), (true, [true, true, true])] {
            let spec = json!({"image": "r.example/a:1", "pullSecretRef": {"name": "logins"}, "plainHTTP": plain_http});
            let bitstream = Bitstream::new("a", serde_json::from_value(spec).unwrap());
            let (settings, reference) = (bitstream.spec.access(), bitstream.spec.image.parse().unwrap());
            let (server, mut script) = Script::start();
            let (places, ()) = tokio::join!(registries.places(&server, &bitstream, &settings, &reference), async {
                script.next().await.reply(200, secret.to_string());
            });
            let have_logins = Vec::from_iter(places.unwrap().iter().map(|place| place.access.credential.is_some()));
            assert_eq!(have_logins, expected, "with plain HTTP: {plain_http}");
        }
    }
}
