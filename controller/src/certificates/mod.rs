//! Creates and rotates the CA and the serving certificates, and keeps every copy of the CA bundle current.
//!
//! Every replica does this, without a leader. Each write is conditional on what was read, and the copies are read
//! before the CA. So a replica can only ever replace a copy with one that is at least as new.

mod authority;
mod pem;

use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use gatefold_service::{client::describe, daemon::Daemon, tls::Identity};
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::{ConfigMap, Secret},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, Patch, PostParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tracing::{info, warn};

use self::{authority::Authority, pem::Pair};
use crate::{
    reconcile::{FIELD_MANAGER, patch_params},
    settings::Settings,
};

/// A Secret with the keys, and a ConfigMap with the bundle.
const CA: &str = "gatefold-ca";
const WEBHOOK_SECRET: &str = "gatefold-webhook-tls";
const WEBHOOK_CONFIGURATIONS: &str = "gatefold";
const CONVERTED: [&str; 2] = ["acceleratorfunctions.fpga.intel.com", "fpgaregions.fpga.intel.com"];
const WEBHOOK_SERVICE: &str = "gatefold-webhook";
const CONTROLLER_SERVICE: &str = "gatefold-controller";
/// On the CA's Secret, this starts a rotation.
const ROTATE_ANNOTATION: &str = "gatefold.dev/rotate";
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Lifetimes {
    /// How long a CA lasts. It is replaced after two thirds of this
    #[arg(long, env = "GATEFOLD_CA_LIFETIME", value_name = "DURATION", default_value = "5y", value_parser = lifetime)]
    ca_lifetime: Duration,
    /// How long a serving certificate lasts. It is replaced after two thirds of this
    #[arg(long, env = "GATEFOLD_CERT_LIFETIME", value_name = "DURATION", default_value = "90d", value_parser = lifetime)]
    cert_lifetime: Duration,
    /// How long a new CA is trusted before it signs, and an old one after. Kubelet must refresh volumes in less
    #[arg(long, env = "GATEFOLD_CA_OVERLAP", value_name = "DURATION", default_value = "1h", value_parser = lifetime)]
    ca_overlap: Duration,
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_secs(10)..=Duration::from_secs(100 * 366 * 86_400);
    allowed.contains(&duration).then_some(duration).ok_or_else(|| "expected between 10s and 100y".to_owned())
}

pub struct Manager {
    client: Client,
    namespace: String,
    lifetimes: Lifetimes,
    /// The CRDs that call the conversion webhook.
    converted: &'static [&'static str],
    identity: Arc<Identity>,
    /// This replica's own certificate. Its key never leaves the process.
    own_certificate: String,
}

impl Manager {
    pub fn new(client: Client, namespace: &str, settings: &Settings, identity: Arc<Identity>) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            lifetimes: settings.lifetimes,
            converted: if settings.inject_conversion_ca { &CONVERTED } else { &[] },
            identity,
            own_certificate: String::new(),
        }
    }

    pub async fn run(mut self, daemon: &Daemon) {
        let identity = self.identity.clone();
        daemon
            .probes
            .ready_unless(move || (!identity.is_set()).then(|| "there is no serving certificate yet".to_owned()));
        let failures: prometheus_client::metrics::counter::Counter =
            daemon.metrics.add("controller_certificate_errors", "Failed attempts to keep the certificates current");
        loop {
            let pause = match self.pass(Timestamp::now().as_second()).await {
                Ok(Pass::Settled) => CHECK_INTERVAL,
                Ok(Pass::Advanced) => Duration::ZERO,
                // Another replica got there first.
                Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409) => {
                    Duration::from_millis(fastrand::u64(50..250))
                }
                Err(error) => {
                    failures.inc();
                    warn!(error = describe(&error), "cannot keep the certificates current");
                    CHECK_INTERVAL
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn pass(&mut self, now: i64) -> Result<Pass> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), &self.namespace);
        let config_maps = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace);
        let mutating = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        let validating = Api::<ValidatingWebhookConfiguration>::all(self.client.clone());
        let definitions = Api::<CustomResourceDefinition>::all(self.client.clone());
        let copies = tokio::try_join!(
            config_maps.get_opt(CA),
            mutating.get_opt(WEBHOOK_CONFIGURATIONS),
            validating.get_opt(WEBHOOK_CONFIGURATIONS),
            secrets.get_opt(WEBHOOK_SECRET),
            futures::future::try_join_all(self.converted.iter().map(|name| definitions.get_opt(name))),
        )?;
        let Some(mut stored) = secrets.get_opt(CA).await? else {
            let data = Some(Authority::new(now, &self.lifetimes)?.encode());
            save(&secrets, Secret { metadata: metadata(CA), data, ..Secret::default() }).await?;
            return Ok(Pass::Advanced);
        };
        let authority = Authority::decode(&stored.data.take().unwrap_or_default());
        let authority = authority.with_context(|| format!("cannot use the Secret {}/{CA}", self.namespace))?;
        self.renew_own(&authority.signing, now)?;

        let bundle = authority.bundle();
        publish(&config_maps, copies.0, &bundle).await?;
        inject(&mutating, copies.1, &bundle).await?;
        inject(&validating, copies.2, &bundle).await?;
        for definition in copies.4.into_iter().flatten() {
            inject_conversion(&definitions, definition, &bundle).await?;
        }
        self.renew_webhook(&secrets, copies.3, &authority.signing, now).await?;

        // A request that comes in mid-rotation waits for that one to end.
        let requested = authority.is_steady() && stored.annotations_mut().remove(ROTATE_ANNOTATION).is_some();
        let Some(next) = authority.advance(now, &self.lifetimes, requested)? else { return Ok(Pass::Settled) };
        save(&secrets, Secret { data: Some(next.encode()), ..stored }).await?;
        Ok(Pass::Advanced)
    }

    fn renew_own(&mut self, ca: &Pair, now: i64) -> Result<()> {
        if !ca.vouches_for(&self.own_certificate, now) {
            let pair = ca.issue(CONTROLLER_SERVICE, &self.namespace, now, self.lifetimes.cert_lifetime)?;
            self.identity.set(pair.certificate.as_bytes(), pair.key.as_bytes())?;
            self.own_certificate = pair.certificate;
            info!("issued this replica a serving certificate");
        }
        Ok(())
    }

    async fn renew_webhook(&self, api: &Api<Secret>, stored: Option<Secret>, ca: &Pair, now: i64) -> Result<()> {
        let new = || Secret {
            metadata: metadata(WEBHOOK_SECRET),
            type_: Some("kubernetes.io/tls".to_owned()),
            ..Secret::default()
        };
        let mut secret = stored.unwrap_or_else(new);
        let data = secret.data.get_or_insert_default();
        if data.get("tls.crt").is_some_and(|pem| ca.vouches_for(&String::from_utf8_lossy(&pem.0), now)) {
            return Ok(());
        }
        let Pair { certificate, key } =
            ca.issue(WEBHOOK_SERVICE, &self.namespace, now, self.lifetimes.cert_lifetime)?;
        data.extend(
            [("tls.crt", certificate), ("tls.key", key)].map(|(name, pem)| (name.to_owned(), ByteString(pem.into()))),
        );
        save(api, secret).await
    }
}

enum Pass {
    Settled,
    Advanced,
}

trait Stored: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned> Stored for K {}

fn metadata(name: &str) -> ObjectMeta {
    let labels = [("app.kubernetes.io/name", "gatefold"), ("app.kubernetes.io/managed-by", FIELD_MANAGER)];
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    ObjectMeta { name: Some(name.to_owned()), labels: Some(labels), ..ObjectMeta::default() }
}

/// Creates an object, or replaces it if it is still as it was read.
async fn save<K: Stored>(api: &Api<K>, object: K) -> Result<()> {
    let params = PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() };
    match object.resource_version() {
        Some(_) => api.replace(&object.name_any(), &params, &object).await?,
        None => api.create(&params, &object).await?,
    };
    info!("wrote the {} {}", K::kind(&()), object.name_any());
    Ok(())
}

async fn publish(api: &Api<ConfigMap>, stored: Option<ConfigMap>, bundle: &str) -> Result<()> {
    let config_map = stored.unwrap_or_else(|| ConfigMap { metadata: metadata(CA), ..ConfigMap::default() });
    let data = Some(BTreeMap::from([("ca.crt".to_owned(), bundle.to_owned())]));
    if config_map.data == data { Ok(()) } else { save(api, ConfigMap { data, ..config_map }).await }
}

/// Sets each `caBundle` of a webhook configuration, and touches nothing else. One that is not there yet can wait.
async fn inject<K: Stored>(api: &Api<K>, stored: Option<K>, bundle: &str) -> Result<()> {
    let Some(stored) = stored else { return Ok(()) };
    let (fields, bundle) = (json!(stored), json!(ByteString(bundle.into())));
    let outdated =
        fields["webhooks"].as_array().into_iter().flatten().filter(|hook| hook["clientConfig"]["caBundle"] != bundle);
    let hooks: Vec<_> =
        outdated.map(|hook| json!({"name": hook["name"], "clientConfig": {"caBundle": bundle}})).collect();
    if hooks.is_empty() {
        return Ok(());
    }
    write_bundle(api, &stored, Patch::Strategic, json!({"webhooks": hooks})).await
}

async fn inject_conversion(
    api: &Api<CustomResourceDefinition>,
    stored: CustomResourceDefinition,
    bundle: &str,
) -> Result<()> {
    let bundle = ByteString(bundle.into());
    let config =
        stored.spec.conversion.as_ref().and_then(|conversion| conversion.webhook.as_ref()?.client_config.as_ref());
    if config.is_none_or(|config| config.ca_bundle.as_ref() == Some(&bundle)) {
        return Ok(());
    }
    let spec = json!({"conversion": {"webhook": {"clientConfig": {"caBundle": bundle}}}});
    write_bundle(api, &stored, Patch::Merge, json!({"spec": spec})).await
}

/// Fails if the object has changed since it was read.
async fn write_bundle<K: Stored>(
    api: &Api<K>,
    stored: &K,
    patch: fn(Value) -> Patch<Value>,
    mut fields: Value,
) -> Result<()> {
    fields["metadata"] = json!({"resourceVersion": stored.resource_version()});
    api.patch(&stored.name_any(), &patch_params(), &patch(fields)).await?;
    info!("updated the CA bundle of the {} {}", K::kind(&()), stored.name_any());
    Ok(())
}
