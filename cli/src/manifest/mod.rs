//! Reads Kubernetes objects from YAML or JSON files, and says where in the file each of their parts is.

mod source;
mod tree;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gatefold_text as text;
use serde::Deserialize;
use serde_json::Value;
use serde_path_to_error::Segment;
use serde_saphyr::Spanned;

use self::{source::Source, tree::Node};
use crate::output;

/// The flags with which `kubectl apply` is given objects.
#[derive(clap::Args)]
pub struct Input {
    /// YAML or JSON: a file, a directory, a URL, or - for standard input. Repeatable
    #[arg(short, long, value_name = "FILE", required_unless_present = "kustomize")]
    pub filename: Vec<PathBuf>,
    /// Also read the directories inside a directory
    #[arg(short = 'R', long)]
    recursive: bool,
    /// A kustomization's directory, in place of --filename
    #[arg(short, long, value_name = "DIR", conflicts_with_all = ["filename", "recursive"])]
    kustomize: Option<PathBuf>,
}

impl Input {
    pub fn read(&self) -> Result<Manifest> {
        let mut sources = Vec::from_iter(self.kustomize.as_deref().map(source::kustomize).transpose()?);
        for path in &self.filename {
            sources.extend(source::read(path, self.recursive)?);
        }
        Manifest::new(sources)
    }
}

/// The objects of one or more files.
pub struct Manifest {
    pub name: String,
    files: Vec<File>,
}

struct File {
    name: String,
    text: String,
    documents: Vec<Spanned<Node>>,
}

impl Manifest {
    /// `path` is anything that `--filename` takes.
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(source::read(path, false)?)
    }

    #[cfg(test)]
    pub fn parse(name: String, bytes: &[u8]) -> Result<Self> {
        Self::new(vec![Source { name, bytes: bytes.to_vec() }])
    }

    fn new(sources: Vec<Source>) -> Result<Self> {
        let name = match &sources[..] {
            [] => bail!("the directory has no .yaml, .yml or .json file"),
            [only] => only.name.clone(),
            [first, others @ ..] => format!("{} and {} more", first.name, others.len()),
        };
        let files = sources.into_iter().map(File::parse).collect::<Result<Vec<_>>>()?;
        ensure!(files.iter().any(|file| !file.documents.is_empty()), "{name}: the file holds no object");
        Ok(Self { name, files })
    }

    /// The top-level objects, which may be lists.
    pub fn documents(&self) -> Result<Vec<Object<'_>>> {
        self.files.iter().flat_map(|file| file.documents.iter().map(|node| Object::new(file, node, None))).collect()
    }
}

impl File {
    fn parse(Source { name, bytes }: Source) -> Result<Self> {
        let text = match text::decode(&bytes) {
            // kubectl reads on, so a Latin-1 comment does no harm. Zeros are of another encoding, or of a binary file.
            Err(error) if !bytes.contains(&0) => {
                output::warn(format_args!("{name}: {error}"));
                text::decode(String::from_utf8_lossy(&bytes).as_bytes())
            }
            text => text,
        };
        let text = text.context(name.clone())?;
        let place = |error: &serde_saphyr::Error| error.location().map(|place| (place.line(), place.column()));
        let tree = text::parse_with_lone_dashes(&text, tree::parse, place).map_err(|error| {
            let cause = tree::explain(&error);
            match error.location() {
                Some(location) => anyhow!("{name}:{}: {cause}{}", location.line(), text::hint(&text, location.line())),
                None => anyhow!("{name}: {cause}"),
            }
        })?;
        for key in tree.repeated_keys {
            let line = key.referenced.line();
            output::warn(format_args!("{name}:{line}: the key {:?} is repeated, and its last value counts", key.value));
        }
        Ok(Self { name, text: tree.text, documents: tree.documents })
    }
}

pub struct Object<'a> {
    pub kind: String,
    file: &'a File,
    node: &'a Spanned<Node>,
}

impl<'a> Object<'a> {
    fn new(file: &'a File, node: &'a Spanned<Node>, implied_kind: Option<&str>) -> Result<Self> {
        let mut object = Self { kind: String::new(), file, node };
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
                items.iter().map(|item| Self::new(self.file, item, Some(kind)).map(Some)).collect()
            }
            Node::Scalar(Value::Null) => Ok(Some(Vec::new())),
            _ => bail!("{}: items must be a list", self.place(&["items"])),
        }
    }

    pub fn to_value(&self) -> Value {
        tree::to_value(self.node, &self.file.text)
    }

    /// A scalar as it was written, so that an ID of digits alone keeps its length and its zeros.
    pub fn text(&self, path: &[&str]) -> Option<&'a str> {
        let node = path.iter().try_fold(self.node, |node, step| Some(node.value.child(step)?.1))?;
        match &node.value {
            Node::Scalar(Value::String(text)) => Some(text),
            Node::Scalar(Value::Number(_) | Value::Bool(_)) | Node::NonFinite => {
                tree::as_written(node, &self.file.text)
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
        format!("{}:{line}", self.file.name)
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
