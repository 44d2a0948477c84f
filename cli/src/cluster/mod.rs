//! The API server, reached with the caller's kubeconfig and rights. Calls block, since commands are sequential.

mod decoder;
mod flags;
mod library;
mod nodes;
mod notices;

use std::{pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{AsyncReadExt, StreamExt, stream};
use gatefold_crds::{FpgaNode, stored::Stored};
use gatefold_kubeconfig::{Options, Target};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, EvictParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::{Request, Status},
    runtime::{WatchStreamExt, watcher},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use tokio::runtime::Runtime;

use self::{
    decoder::{Decoder, RawObject},
    notices::Notices,
};
pub use self::{
    flags::{Connection, object_name},
    notices::check_warnings,
};
use crate::{fleet::Fleet, output};

const PAGE_SIZE: u32 = 500;
const MAX_CONCURRENT_REQUESTS: usize = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

impl Connection {
    pub fn open(&self) -> Result<Cluster> {
        if self.match_server_version {
            output::warn("--match-server-version has no effect, since the plugin has no version of Kubernetes");
        }
        let notices = Notices::new(self.verbosity.unwrap_or_default(), self.warnings_as_errors);
        let options = Options {
            user_agent: concat!("kubectl-fpga/", env!("CARGO_PKG_VERSION")),
            connect_timeout: CONNECT_TIMEOUT,
            silence_limit: None,
            observer: Box::new(move |exchange| notices.observe(exchange)),
        };
        let target = Target::find(&self.overrides())?;
        // As for kubectl, a namespace that cannot exist stops no command that does without one. It only has to fit in a URL.
        let namespace = target.namespace.clone();
        object_name(&namespace.to_ascii_lowercase().replace('_', "-"))
            .map_err(|rule| anyhow!("the namespace {namespace:?} is not valid: {rule}"))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(gatefold_kubeconfig::client(target, options))?;
        let timeout = if self.request_timeout.is_zero() { Duration::MAX } else { self.request_timeout };
        Ok(Cluster { client, namespace, timeout, runtime, decoder: Decoder::default() })
    }
}

/// The API server's own account of why it did not do something.
#[derive(Debug)]
pub struct Rejection(Box<Status>);

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.0.code, self.0.message.trim()) {
            (401, message) => write!(f, "the API server does not accept the credentials ({message}); log in again"),
            (code, "") => write!(f, "the API server answers with HTTP status {code}"),
            (_, message) => f.write_str(message),
        }
    }
}

impl std::error::Error for Rejection {}

/// A collection whose kind the cluster does not have.
#[derive(Debug)]
struct NotServed(String);

impl std::fmt::Display for NotServed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the cluster does not serve {}; is Gatefold installed?", self.0)
    }
}

impl std::error::Error for NotServed {}

pub fn has_code(error: &anyhow::Error, code: u16) -> bool {
    error.downcast_ref::<Rejection>().is_some_and(|rejection| rejection.0.code == code)
}

/// `None`, with a warning that says `consequence`, if the caller lacks the right.
pub fn if_allowed<T>(result: Result<T>, consequence: &str) -> Result<Option<T>> {
    match result {
        Err(error) if has_code(&error, 403) => {
            output::warn(format_args!("{consequence}: {error}"));
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// `None`, without a warning, if the caller lacks the right or the cluster lacks the kind.
pub fn if_available<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if has_code(&error, 403) || error.is::<NotServed>() => Ok(None),
        result => result.map(Some),
    }
}

/// The URL of a kind's objects in one namespace, or in all.
pub fn collection<K: Resource<DynamicType = ()>>(namespace: Option<&str>) -> String {
    K::url_path(&(), namespace)
}

/// The elements of a list, which may be absent.
pub fn each(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// A string, which may be absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An object's condition of this type, or null.
pub fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    each(&object["status"]["conditions"]).find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}

pub struct Cluster {
    pub namespace: String,
    client: Client,
    timeout: Duration,
    runtime: Runtime,
    decoder: Decoder,
}

/// A page of a list. Its items are decoded one by one.
#[derive(Deserialize)]
struct Page {
    items: Option<Vec<Box<RawValue>>>,
    #[serde(default)]
    metadata: Value,
}

/// What a watch tells of the `FpgaNode`s.
pub enum FleetEvent {
    /// Every node is about to be sent again.
    ListStarted,
    /// The node is `None` if it cannot be read.
    Changed {
        name: String,
        node: Option<Box<FpgaNode>>,
    },
    Deleted {
        name: String,
    },
    ListEnded,
}

impl Cluster {
    async fn send(&self, request: http::Request<Vec<u8>>) -> Result<String> {
        let read = async {
            let mut body = Vec::new();
            let mut reply = pin!(self.client.request_stream(request).await?);
            reply.read_to_end(&mut body).await.map_err(kube::Error::ReadEvents)?;
            // The API server passes on the raw bytes of a built-in kind's `managedFields`, which need not be UTF-8.
            Ok(String::from_utf8_lossy(&body).into_owned())
        };
        let reply = tokio::time::timeout(self.timeout, read).await;
        match reply.map_err(|_| anyhow!("the API server did not answer within {:?}", self.timeout))? {
            Ok(body) => Ok(body),
            Err(kube::Error::Api(status)) => Err(Rejection(status).into()),
            Err(kube::Error::Service(error)) => Err(anyhow!("{error}")),
            Err(error) => Err(anyhow!("cannot reach the API server: {}", anyhow!(error).root_cause())),
        }
    }

    fn call<T: DeserializeOwned>(&self, request: http::Request<Vec<u8>>) -> Result<T> {
        serde_json::from_str(&self.runtime.block_on(self.send(request))?).context("the API server's answer is not JSON")
    }

    fn get_raw(&self, collection: &str, name: &str) -> Result<Option<RawObject>> {
        match self.call(Request::new(collection).get(name, &GetParams::default())?) {
            Err(error) if has_code(&error, 404) => Ok(None),
            result => Ok(Some(RawObject::new(collection, result?))),
        }
    }

    fn list_raw(&self, collection: &str, params: ListParams) -> Result<Vec<RawObject>> {
        let mut params = params.limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let page: Page =
                self.call(Request::new(collection).list(&params)?).map_err(|error| match has_code(&error, 404) {
                    true => NotServed(collection.to_owned()).into(),
                    false => error,
                })?;
            objects.extend(page.items.into_iter().flatten().map(|json| RawObject::new(collection, json)));
            match text(&page.metadata["continue"]) {
                "" => return Ok(objects),
                token => params = params.continue_token(token),
            }
        }
    }

    pub fn get_as<K: DeserializeOwned>(&self, collection: &str, name: &str) -> Result<Option<K>> {
        self.get_raw(collection, name)?.map(|object| self.decoder.require(&object)).transpose()
    }

    pub fn get(&self, collection: &str, name: &str) -> Result<Option<Value>> {
        self.get_as(collection, name)
    }

    /// An unreadable object is left out, with a warning.
    pub fn list(&self, collection: &str, params: ListParams) -> Result<Vec<Value>> {
        Ok(self.list_raw(collection, params)?.iter().filter_map(|object| self.decoder.decode_or_skip(object)).collect())
    }

    pub fn all<K: Resource<DynamicType = ()>>(&self, namespace: Option<&str>) -> Result<Vec<Value>> {
        self.list(&collection::<K>(namespace), ListParams::default())
    }

    pub fn merge(&self, collection: &str, name: &str, patch: &Value) -> Result<()> {
        let params = PatchParams { field_manager: Some("kubectl-fpga".to_owned()), ..PatchParams::default() };
        self.runtime.block_on(self.send(Request::new(collection).patch(name, &params, &Patch::Merge(patch))?)).map(drop)
    }

    /// Fails with code 429 if a disruption budget forbids it, and with 409 if another pod has taken the name.
    pub fn evict(&self, pod: &Value) -> Result<()> {
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|field| text(&pod["metadata"][field]));
        let this_pod = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let params =
            EvictParams { delete_options: Some(DeleteParams::default().preconditions(this_pod)), ..Default::default() };
        let request = Request::new(collection::<Pod>(Some(namespace))).evict(name, &params)?;
        self.runtime.block_on(self.send(request)).map(drop)
    }

    /// Passes an object through admission, and stores nothing.
    pub fn try_create(&self, collection: &str, object: &Value) -> Result<()> {
        let params = PostParams { dry_run: true, field_manager: None };
        self.runtime
            .block_on(self.send(Request::new(collection).create(&params, serde_json::to_vec(object)?)?))
            .map(drop)
    }

    /// The bodies at these URLs, in their order.
    pub fn fetch(&self, urls: &[String]) -> Vec<Result<String>> {
        let fetch = |url| async move { self.send(http::Request::get(url).body(Vec::new())?).await };
        self.runtime.block_on(stream::iter(urls).map(fetch).buffered(MAX_CONCURRENT_REQUESTS).collect())
    }

    pub fn fleet(&self) -> Result<Fleet> {
        let nodes = self.list_raw(&collection::<FpgaNode>(None), ListParams::default())?;
        Ok(Fleet(nodes.iter().filter_map(|node| self.decoder.decode_or_skip(node)).collect()))
    }

    /// Follows the `FpgaNode`s, across lost connections, until `handle` fails or the caller turns out to lack the right.
    pub fn watch_fleet(&self, mut handle: impl FnMut(FleetEvent) -> Result<()>) -> Result<()> {
        self.runtime.block_on(async {
            let events = watcher(Api::<Stored<FpgaNode>>::all(self.client.clone()), watcher::Config::default());
            let mut events = events.default_backoff().boxed();
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => handle(self.fleet_event(event))?,
                    Err(
                        watcher::Error::WatchStartFailed(kube::Error::Api(status)) | watcher::Error::WatchError(status),
                    ) if status.is_forbidden() => return Err(Rejection(status).into()),
                    Err(error) => output::warn(format_args!("trying again: {}", anyhow!(error).root_cause())),
                }
            }
            Ok(())
        })
    }

    fn fleet_event(&self, event: watcher::Event<Stored<FpgaNode>>) -> FleetEvent {
        match event {
            watcher::Event::Init => FleetEvent::ListStarted,
            watcher::Event::Apply(node) | watcher::Event::InitApply(node) => {
                let name = node.name_any();
                let node = self.decoder.unwrap_or_skip(&format!("fpganodes/{name}"), node);
                FleetEvent::Changed { name, node: node.map(Box::new) }
            }
            watcher::Event::Delete(node) => FleetEvent::Deleted { name: node.name_any() },
            watcher::Event::InitDone => FleetEvent::ListEnded,
        }
    }
}
