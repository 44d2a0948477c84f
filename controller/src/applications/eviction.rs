//! Moves applications' pods off nodes that have left their pool. Kubernetes heeds a node selector only at the start.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use futures::StreamExt;
use gatefold_crds::{POOL_LABEL, application::APPLICATION_LABEL};
use gatefold_service::{daemon::Daemon, metrics::Counters, probes::Heartbeat};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, EvictParams, ObjectMeta, Preconditions},
    core::PartialObjectMeta,
    runtime::{
        WatchStreamExt,
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde::{Deserialize, de::DeserializeOwned};
use tracing::{debug, info, warn};

use super::{STUCK_AFTER, watch_config};

/// A sweep that finds nothing makes no call. A refused eviction is tried again by the next.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

type NodeLabels = PartialObjectMeta<Node>;

/// As much of a pod as says where it is and where it belongs.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
struct PlacedPod {
    metadata: ObjectMeta,
    spec: Placement,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placement {
    node_name: Option<String>,
    node_selector: Option<BTreeMap<String, String>>,
}

impl PlacedPod {
    /// The pool is read from the node selector, which cannot be edited, and not from a label.
    fn must_leave(&self, node: &NodeLabels) -> bool {
        let pool = self.spec.node_selector.as_ref().and_then(|selector| selector.get(POOL_LABEL));
        pool.is_some() && pool != node.labels().get(POOL_LABEL) && self.metadata.deletion_timestamp.is_none()
    }
}

pub struct Evictor {
    client: Client,
    heartbeat: Heartbeat,
    outcomes: Counters<1>,
}

impl Evictor {
    pub fn new(client: Client, daemon: &Daemon) -> Self {
        let heartbeat = daemon.probes.heartbeat("the evictor", STUCK_AFTER);
        let outcomes = daemon.metrics.add("controller_evictions", "Attempts to evict applications' pods, by outcome");
        Self { client, heartbeat, outcomes }
    }

    pub async fn run(&self) {
        let running = watch_config().labels(APPLICATION_LABEL).fields("status.phase!=Succeeded,status.phase!=Failed");
        let (pods, watch_pods) = cache::<PlacedPod>(self.client.clone(), running);
        let (nodes, watch_nodes) = cache::<NodeLabels>(self.client.clone(), watch_config().labels(POOL_LABEL));
        let sweeps = async {
            let _ = nodes.wait_until_ready().await;
            loop {
                self.sweep(&pods, &nodes).await;
                tokio::time::sleep(SWEEP_INTERVAL).await;
            }
        };
        tokio::join!(watch_pods, watch_nodes, sweeps);
    }

    async fn sweep(&self, pods: &Store<PlacedPod>, nodes: &Store<NodeLabels>) {
        // Only nodes that have a pool are watched.
        let poolless = NodeLabels::default();
        for pod in pods.state() {
            let Some(node) = &pod.spec.node_name else { continue };
            if !pod.must_leave(nodes.get(&ObjectRef::new(node)).as_deref().unwrap_or(&poolless)) {
                continue;
            }
            let (namespace, name) = (pod.namespace(), pod.name_any());
            let outcome = match self.heartbeat.during(self.evict(&pod, node)).await {
                Ok(false) => continue,
                Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => continue,
                Ok(true) => {
                    info!(namespace, pod = name, node, "evicted a pod from a node that has left its pool");
                    "evicted"
                }
                Err(kube::Error::Api(status)) if status.code == 429 => {
                    debug!(namespace, pod = name, reason = status.message, "an eviction must wait");
                    "refused"
                }
                Err(error) => {
                    warn!(namespace, pod = name, %error, "cannot evict");
                    "error"
                }
            };
            self.outcomes.get_or_create(&[("outcome", outcome)]).inc();
        }
    }

    /// Returns whether it was called for: the scheduler may have seen a node's new label before this cache did.
    async fn evict(&self, pod: &PlacedPod, node: &str) -> kube::Result<bool> {
        if !pod.must_leave(&Api::all(self.client.clone()).get(node).await?) {
            return Ok(false);
        }
        let this_pod = DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        pods.evict(&pod.name_any(), &EvictParams { delete_options: Some(this_pod), ..EvictParams::default() }).await?;
        Ok(true)
    }
}

/// The store stays current for as long as the future is polled.
fn cache<K>(client: Client, config: watcher::Config) -> (Store<K>, impl Future<Output = ()>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client), config).default_backoff().modify(|object| {
        let meta = object.meta_mut();
        (meta.managed_fields, meta.annotations, meta.owner_references) = (None, None, None);
        meta.labels.iter_mut().for_each(|labels| labels.retain(|label, _| label == POOL_LABEL));
    });
    let watch = events.reflect(writer).for_each(async |event| {
        if let Err(error) = event {
            warn!(%error, "cannot watch {} for evictions", K::plural(&()));
        }
    });
    (store, watch)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn must_leave(metadata: Value, selector: Value, node_labels: Value) -> bool {
        let pod = json!({"metadata": metadata, "spec": {"nodeName": "n", "nodeSelector": selector}});
        let node = serde_json::from_value(json!({"metadata": {"labels": node_labels}})).unwrap();
        serde_json::from_value::<PlacedPod>(pod).unwrap().must_leave(&node)
    }

    #[test]
    fn only_a_pod_that_is_pinned_to_another_pool_must_leave() {
        let pool = |name| json!({POOL_LABEL: name});
        assert!(must_leave(json!({}), pool("a"), pool("b")));
        assert!(must_leave(json!({}), pool("a"), Value::Null));
        assert!(!must_leave(json!({}), pool("a"), pool("a")));
        assert!(!must_leave(json!({"labels": pool("a")}), Value::Null, pool("b")));
        assert!(!must_leave(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}), pool("a"), pool("b")));
    }
}
