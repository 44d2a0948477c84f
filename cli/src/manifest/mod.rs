//! Reads Kubernetes objects from YAML or JSON files, and says where in the file each of their parts is.

mod tree;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gatefold_text as text;
use serde::Deserialize;
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use self::tree::Node;

const MAX_MIB: u64 = 16;

pub struct Manifest {
    pub name: String,
    text: String,
    documents: Vec<Spanned<Node>>,
}

impl Manifest {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self> {
        let (name, reader): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
            Some("-") => ("<stdin>".to_owned(), Ok(Box::new(io::stdin()))),
            _ => (path.display().to_string(), File::open(path).map(|file| Box::new(file) as _)),
        };
        let mut bytes = Vec::new();
        reader.and_then(|reader| reader.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes)).context(name.clone())?;
        ensure!(bytes.len() as u64 <= MAX_MIB << 20, "{name}: the file is over the limit of {MAX_MIB} MiB");
        Self::parse(name, &bytes)
    }

    pub fn parse(name: String, bytes: &[u8]) -> Result<Self> {
        let text = text::decode(bytes).context(name.clone())?;
        let documents = tree::parse(&text).map_err(|error| match error.location() {
            Some(location) => anyhow!("{name}:{}: {error}{}", location.line(), text::hint(&text, location.line())),
            None => anyhow!("{name}: {error}"),
        })?;
        ensure!(!documents.is_empty(), "{name}: the file holds no object");
        Ok(Self { name, text, documents })
    }

    /// The top-level objects, which may be lists.
    pub fn documents(&self) -> Result<Vec<Object<'_>>> {
        self.documents.iter().map(|node| Object::new(self, node, None)).collect()
    }
}

pub struct Object<'a> {
    pub kind: String,
    manifest: &'a Manifest,
    node: &'a Spanned<Node>,
}

impl<'a> Object<'a> {
    fn new(manifest: &'a Manifest, node: &'a Spanned<Node>, implied_kind: Option<&str>) -> Result<Self> {
        let mut object = Self { kind: String::new(), manifest, node };
        if !matches!(node.value, Node::Map(_)) {
            bail!("{}: expected a Kubernetes object, with apiVersion and kind", object.place(&[]));
        }
        let kind = object.text(&["kind"]).or(implied_kind).filter(|kind| !kind.is_empty());
        object.kind = kind.with_context(|| format!("{}: the object has no kind", object.place(&[])))?.to_owned();
        Ok(object)
    }

    /// The objects in a `List`. The API server leaves the kind out of those in a `PodList` and the like.
    pub fn items(&self) -> Result<Option<Vec<Self>>> {
        let Some((kind, (_, items))) = self.kind.strip_suffix("List").zip(self.node.value.child("items")) else {
            return Ok(None);
        };
        match &items.value {
            Node::Sequence(items) => {
                items.iter().map(|item| Self::new(self.manifest, item, Some(kind)).map(Some)).collect()
            }
            Node::Scalar(Value::Null) => Ok(Some(Vec::new())),
            _ => bail!("{}: items must be a list", self.place(&["items"])),
        }
    }

    pub fn to_value(&self) -> Value {
        tree::to_value(self.node, &self.manifest.text)
    }

    /// A scalar as it was written, so that an ID of digits alone keeps its length and its zeros.
    pub fn text(&self, path: &[&str]) -> Option<&'a str> {
        let node = path.iter().try_fold(self.node, |node, step| Some(node.value.child(step)?.1))?;
        match &node.value {
            Node::Scalar(Value::String(text)) => Some(text),
            Node::Scalar(Value::Number(_) | Value::Bool(_)) | Node::NonFinite => {
                tree::as_written(node, &self.manifest.text)
            }
            _ => None,
        }
    }

    /// `file:line` of as much of `path` as exists.
    pub fn place(&self, path: &[&str]) -> String {
        let (mut line, mut node) = (self.node.referenced.line(), self.node);
        for step in path {
            let Some(child) = node.value.child(step) else { break };
            (line, node) = child;
        }
        format!("{}:{line}", self.manifest.name)
    }

    /// Reads `value`, the part of this object at `path`. An error names the line and the field.
    pub fn decode<'v, T: Deserialize<'v>>(&self, path: &[&str], value: &'v Value) -> Result<T> {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let steps = error.path().iter().map(|segment| match segment {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            });
            let steps: Vec<_> = steps.collect();
            let path: Vec<_> = path.iter().copied().chain(steps.iter().map(String::as_str)).collect();
            anyhow!("{}: {error}", self.place(&path))
        })
    }
}
