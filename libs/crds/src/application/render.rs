//! Turns an application into objects. The result depends on nothing else, not even on the order of its lists.

use std::{collections::BTreeMap, fmt};

use gatefold_model::excerpt;
use serde_json::{Map, Value, json};

use super::{APPLICATION_LABEL, FpgaApplication, Kind, Manifest, Placement};
use crate::POOL_LABEL;

const POD: [&str; 3] = ["spec", "template", "spec"];
const CONTAINER_LISTS: [&str; 2] = ["containers", "initContainers"];
/// Each pool copies every Deployment, and an override may be copied into every container. These bound the product.
const MAX_CONTAINERS: usize = 32;
const MAX_RENDERED_BYTES: usize = 8 << 20;
/// A manifest copied from a cluster has these. Their owners would write them back for ever.
const FOREIGN_ANNOTATIONS: [&str; 2] =
    ["deployment.kubernetes.io/revision", "kubectl.kubernetes.io/last-applied-configuration"];

/// One object of an application. It keeps its identity even if it cannot be rendered.
#[derive(Clone, Debug, PartialEq)]
pub struct Rendered {
    pub kind: Kind,
    pub name: String,
    pub pool: Option<String>,
    pub object: Result<Value, Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The fields and indexes that lead from the application to the cause.
    pub path: Vec<String>,
    pub message: String,
}

impl Problem {
    fn new(dotted_path: &str, message: impl Into<String>) -> Self {
        Self { path: dotted_path.split('.').map(str::to_owned).collect(), message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, step) in self.path.iter().enumerate() {
            match step.parse::<usize>() {
                Ok(index) => write!(f, "[{index}]")?,
                Err(_) => write!(f, "{}{step}", if depth == 0 { "" } else { "." })?,
            }
        }
        write!(f, ": {}", self.message)
    }
}

/// An item of one of the spec's lists, with its path.
struct Located<'a, T>(String, &'a T);

fn locate<'a, T>(list: &str, items: &'a [T]) -> Vec<Located<'a, T>> {
    items.iter().enumerate().map(|(index, item)| Located(format!("spec.{list}.{index}"), item)).collect()
}

impl FpgaApplication {
    /// Sorted by kind and name. The objects have no owner reference yet.
    pub fn render(&self) -> Vec<Rendered> {
        let pools = locate("pools", &self.spec.pools);
        let (mut all, mut bytes) = (BTreeMap::new(), 0);
        for manifest in locate("manifests", &self.spec.manifests) {
            let Manifest { kind, metadata, .. } = manifest.1;
            let copies = if *kind == Kind::Deployment { pools.iter().map(Some).collect() } else { vec![None] };
            for placement in copies {
                let pool = placement.map(|placement| placement.1.name.clone());
                let name = pool.iter().fold(metadata.name.clone(), |name, pool| format!("{name}-{pool}"));
                let identity = (*kind, name.clone());
                let object = match all.get(&identity) {
                    None if bytes > MAX_RENDERED_BYTES => Err(Problem::new(
                        &manifest.0,
                        format!("the application renders to over {} MiB", MAX_RENDERED_BYTES >> 20),
                    )),
                    None => self.object(&name, &manifest, placement).map(Value::Object),
                    Some(_) => Err(Problem::new(&manifest.0, format!("more than one {kind} would be named {name}"))),
                };
                bytes += object.as_ref().map_or(0, |object| object.to_string().len());
                let object = placement.map_or(Ok(()), |placement| self.check(placement)).and(object);
                all.insert(identity, Rendered { kind: *kind, name, pool, object });
            }
        }
        all.into_values().collect()
    }

    /// What is wrong with a pool's entry, whichever Deployment it is used for.
    fn check(&self, Located(at, placement): &Located<Placement>) -> Result<(), Problem> {
        if self.spec.pools.iter().filter(|other| other.name == placement.name).count() > 1 {
            return Err(Problem::new(at, format!("the pool {} is listed twice", placement.name)));
        }
        let known = self.container_names();
        for (list, index, edit) in placement.overrides.iter().flat_map(|overrides| overrides.edits()) {
            if let Some(name) = edit.container().filter(|name| !known.contains(name)) {
                let (name, known) = (excerpt(name), excerpt(&known.join(", ")));
                let message = format!("no Deployment has a container {name:?}; the containers are: {known}");
                return Err(Problem::new(&format!("{at}.overrides.{list}.{index}.container"), message));
            }
        }
        Ok(())
    }

    fn container_names(&self) -> Vec<&str> {
        let deployments = self.spec.manifests.iter().filter(|manifest| manifest.kind == Kind::Deployment);
        let pods = deployments.filter_map(|manifest| manifest.content.get("spec")?.pointer("/template/spec"));
        let containers = pods.flat_map(|pod| CONTAINER_LISTS.map(|list| pod[list].as_array())).flatten().flatten();
        let mut names: Vec<_> = containers.filter_map(|container| container["name"].as_str()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn object(
        &self,
        name: &str,
        Located(at, manifest): &Located<Manifest>,
        placement: Option<&Located<Placement>>,
    ) -> Result<Map<String, Value>, Problem> {
        let Manifest { api_version, kind, metadata, content } = manifest;
        if api_version != kind.api_version() {
            let message = format!("a {kind} is {}, not {:?}", kind.api_version(), excerpt(api_version));
            return Err(Problem::new(&format!("{at}.apiVersion"), message));
        }
        let namespace = self.metadata.namespace.as_deref().unwrap_or("default");
        if let Some(other) = metadata.namespace.as_ref().filter(|other| *other != namespace) {
            let message = format!("an application in {namespace} cannot create objects in {}", excerpt(other));
            return Err(Problem::new(&format!("{at}.metadata.namespace"), message));
        }

        let mut meta = json!({"name": name, "labels": metadata.labels});
        if let Some(namespace) = &self.metadata.namespace {
            meta["namespace"] = namespace.as_str().into();
        }
        let mut annotations = metadata.annotations.clone().unwrap_or_default();
        annotations.retain(|key, _| !FOREIGN_ANNOTATIONS.contains(&key.as_str()));
        if !annotations.is_empty() {
            meta["annotations"] = json!(annotations);
        }
        let mut object = Map::from_iter([
            ("apiVersion".to_owned(), json!(api_version)),
            ("kind".to_owned(), json!(kind)),
            ("metadata".to_owned(), meta),
        ]);
        object.extend(content.clone().into_iter().filter(|(field, _)| field != "status"));

        let application = self.metadata.name.as_deref().unwrap_or_default();
        let in_manifest = |message| Problem::new(at, message);
        reserve(&mut object, &["metadata", "labels"], APPLICATION_LABEL, application).map_err(in_manifest)?;
        if let Some(placement) = placement {
            pin(&mut object, application, &placement.1.name).map_err(in_manifest)?;
            apply_overrides(&mut object, placement)?;
        }
        Ok(object)
    }
}

/// Ties a Deployment's pods to the pool's nodes, and gives it a selector that no other copy's pods match.
fn pin(deployment: &mut Map<String, Value>, application: &str, pool: &str) -> Result<(), String> {
    let pod = object_at(deployment, &POD)?;
    if pod.get("containers").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        return Err("spec.template.spec.containers must list a container".to_owned());
    }
    if CONTAINER_LISTS.iter().filter_map(|list| pod.get(*list)?.as_array()).map(Vec::len).sum::<usize>()
        > MAX_CONTAINERS
    {
        return Err(format!("spec.template.spec may have at most {MAX_CONTAINERS} containers"));
    }
    if pod.get("nodeName").is_some_and(|name| !name.is_null() && name != "") {
        return Err("spec.template.spec.nodeName would put every pool's pods on one node".to_owned());
    }
    reserve(pod, &["nodeSelector"], POOL_LABEL, pool)?;
    let (selector, template) = (["spec", "selector", "matchLabels"], ["spec", "template", "metadata", "labels"]);
    for labels in [&["metadata", "labels"][..], &selector, &template] {
        reserve(deployment, labels, APPLICATION_LABEL, application)?;
        reserve(deployment, labels, POOL_LABEL, pool)?;
    }
    Ok(())
}

fn apply_overrides(deployment: &mut Map<String, Value>, placement: &Located<Placement>) -> Result<(), Problem> {
    let Some(overrides) = &placement.1.overrides else { return Ok(()) };
    let at = format!("{}.overrides", placement.0);
    let in_overrides = |message| Problem::new(&at, message);
    if let Some(replicas) = overrides.replicas {
        object_at(deployment, &["spec"]).map_err(in_overrides)?.insert("replicas".to_owned(), replicas.into());
    }
    let pod = object_at(deployment, &POD).map_err(in_overrides)?;
    for (label, value) in overrides.node_selector.iter().flatten() {
        if label == POOL_LABEL {
            return Err(Problem::new(&format!("{at}.nodeSelector"), format!("{label} is set from the pool's name")));
        }
        object_at(pod, &["nodeSelector"]).map_err(in_overrides)?.insert(label.clone(), value.as_str().into());
    }
    for (field, index, edit) in overrides.edits() {
        for list in CONTAINER_LISTS {
            let containers = pod.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
            containers
                .filter(|container| edit.container().map_or(list == "containers", |name| container["name"] == name))
                .filter_map(Value::as_object_mut)
                .try_for_each(|container| edit.apply(container))
                .map_err(|message| Problem::new(&format!("{at}.{field}.{index}"), message))?;
        }
    }
    Ok(())
}

/// Sets a label that is Gatefold's to set.
fn reserve(object: &mut Map<String, Value>, path: &[&str], label: &str, value: &str) -> Result<(), String> {
    match object_at(object, path)?.insert(label.to_owned(), value.into()) {
        Some(other) if other != value => Err(format!("remove {label} from {}: Gatefold sets it", path.join("."))),
        _ => Ok(()),
    }
}

/// The map at `path`, which is made if it is absent or null.
pub fn object_at<'a>(root: &'a mut Map<String, Value>, path: &[&str]) -> Result<&'a mut Map<String, Value>, String> {
    path.iter().enumerate().try_fold(root, |parent, (depth, step)| {
        let child = parent.entry(*step).or_insert(Value::Null);
        if child.is_null() {
            *child = Map::new().into();
        }
        child.as_object_mut().ok_or_else(|| format!("{} must be a map", path[..=depth].join(".")))
    })
}
