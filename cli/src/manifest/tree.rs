//! YAML parsed into a tree in which each value knows its place in the file.

use std::{collections::HashMap, fmt, mem};

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, value::RawValue};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

/// The spellings of YAML 1.1, which kubectl follows. Any other mix of cases is a string.
const TRUE: [&str; 11] = ["y", "Y", "yes", "Yes", "YES", "on", "On", "ON", "true", "True", "TRUE"];
const FALSE: [&str; 11] = ["n", "N", "no", "No", "NO", "off", "Off", "OFF", "false", "False", "FALSE"];
/// Up to here, a float holds every whole number.
const MAX_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 2_000_000;

type Entry = (Spanned<String>, Spanned<Node>);

pub enum Node {
    Scalar(Value),
    /// Looks like a number that JSON cannot hold, such as the commit `12e4567`. kubectl takes it as a string.
    NonFinite,
    Sequence(Vec<Spanned<Node>>),
    Map(Vec<Entry>),
}

pub struct Tree {
    /// What the nodes' places refer to. It has the lines of the file.
    pub text: String,
    /// Without the empty ones.
    pub documents: Vec<Spanned<Node>>,
    pub repeated_keys: Vec<Spanned<String>>,
}

/// Scalars are typed as kubectl types them: `0644` is octal.
pub fn parse(text: &str) -> Result<Tree, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        // The size of the file already bounds the number of documents, and the nodes bound what aliases expand to.
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let array = json_stream_as_array(text);
    let (text, mut documents) = match array {
        Some(array) => {
            let documents = serde_saphyr::from_str_with_options(&array, options)?;
            (array, documents)
        }
        None => (text.to_owned(), serde_saphyr::from_multiple_with_options(text, options)?),
    };
    let mut repeated_keys = Vec::new();
    documents.iter_mut().for_each(|document| read_as_kubectl(document, &text, &mut repeated_keys));
    Ok(Tree { text, documents, repeated_keys })
}

pub fn explain(error: &serde_saphyr::Error) -> String {
    match error {
        serde_saphyr::Error::Budget { breach: serde_saphyr::budget::BudgetBreach::Depth { .. }, .. } => {
            format!("it is nested deeper than the limit of {MAX_DEPTH} levels")
        }
        serde_saphyr::Error::Budget { .. } => "it has too many values, anchors or aliases".to_owned(),
        _ => error.render_with_formatter(&UserMessageFormatter),
    }
}

/// kubectl takes several JSON objects in a row, as `jq` prints them. They are no YAML until commas part them.
fn json_stream_as_array(text: &str) -> Option<String> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut objects, mut start) = (Vec::new(), 0);
    while let Some(object) = stream.next() {
        object.ok().filter(|object| object.get().starts_with('{'))?;
        objects.push(text.get(start..stream.byte_offset())?);
        start = stream.byte_offset();
    }
    (objects.len() > 1).then(|| format!("[{}]", objects.join(",")))
}

/// Changes what kubectl's YAML library reads otherwise than this one.
fn read_as_kubectl(node: &mut Spanned<Node>, text: &str, repeated_keys: &mut Vec<Spanned<String>>) {
    let written = as_written(node, text).unwrap_or_default();
    match &mut node.value {
        Node::Scalar(value @ Value::Bool(_)) if boolean(written).is_none() && !written.is_empty() => {
            *value = written.into();
        }
        // The API server takes `replicas: 2.0` from kubectl, which sends it as `2`.
        Node::Scalar(value) if value.is_f64() => {
            if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < MAX_EXACT) {
                *value = (whole as i64).into();
            }
        }
        Node::Scalar(_) | Node::NonFinite => {}
        Node::Sequence(items) => items.iter_mut().for_each(|item| read_as_kubectl(item, text, repeated_keys)),
        Node::Map(entries) => {
            entries.iter_mut().for_each(|(_, item)| read_as_kubectl(item, text, repeated_keys));
            *entries = resolve_keys(mem::take(entries), text, repeated_keys);
        }
    }
}

/// Gives each key one value. The last counts, even if it comes from a `<<` that follows the key itself.
fn resolve_keys(entries: Vec<Entry>, text: &str, repeated_keys: &mut Vec<Spanned<String>>) -> Vec<Entry> {
    let mut resolved = Vec::new();
    // Each key's index in `resolved`, and whether it was written in this map and not merged into it.
    let mut seen = HashMap::new();
    for (mut key, item) in entries {
        let is_unquoted = as_written(&key, text) == Some(key.value.as_str());
        let is_own = !(is_unquoted && key.value == "<<");
        if is_unquoted && let Some(typed) = typed_key(&key.value) {
            key.value = typed;
        }
        for entry in if is_own { vec![(key, item)] } else { merged(item.value) } {
            let (index, was_own) = seen.entry(entry.0.value.clone()).or_insert((resolved.len(), false));
            if mem::replace(was_own, is_own) && is_own {
                repeated_keys.push(entry.0.clone());
            }
            match resolved.get_mut(*index) {
                Some(earlier) => *earlier = entry,
                None => resolved.push(entry),
            }
        }
    }
    resolved
}

/// The entries that `<<` brings. Of several maps the first counts, so it comes last.
fn merged(node: Node) -> Vec<Entry> {
    match node {
        Node::Map(entries) => entries,
        Node::Sequence(maps) => maps.into_iter().rev().flat_map(|map| merged(map.value)).collect(),
        Node::Scalar(_) | Node::NonFinite => Vec::new(),
    }
}

/// kubectl types a key as it does a value, and then prints it: `on` becomes `true`, and `0x10` becomes `16`.
fn typed_key(key: &str) -> Option<String> {
    let octal = key.strip_prefix('0').map(|digits| (digits, 8));
    let number = key.strip_prefix("0x").map(|digits| (digits, 16)).or(octal);
    let number = number.and_then(|(digits, radix)| u32::from_str_radix(digits, radix).ok());
    boolean(key).map(|value| value.to_string()).or(number.map(|number| number.to_string()))
}

fn boolean(written: &str) -> Option<bool> {
    (TRUE.contains(&written) || FALSE.contains(&written)).then(|| TRUE.contains(&written))
}

/// `text` is what `node` was parsed from.
pub fn to_value(node: &Spanned<Node>, text: &str) -> Value {
    match &node.value {
        Node::Scalar(value) => value.clone(),
        Node::NonFinite => as_written(node, text).into(),
        Node::Sequence(items) => items.iter().map(|item| to_value(item, text)).collect(),
        Node::Map(entries) => entries.iter().map(|(key, item)| (key.value.clone(), to_value(item, text))).collect(),
    }
}

pub fn as_written<'a, T>(node: &Spanned<T>, text: &'a str) -> Option<&'a str> {
    let span = node.defined.span();
    text.get(span.byte_offset()? as usize..)?.get(..span.byte_len()? as usize)
}

impl Node {
    /// The value under a key or an index, and the line on which that entry starts.
    pub fn child(&self, step: &str) -> Option<(u64, &Spanned<Node>)> {
        match self {
            Self::Scalar(_) | Self::NonFinite => None,
            Self::Sequence(items) => items.get(step.parse::<usize>().ok()?).map(|item| (item.referenced.line(), item)),
            Self::Map(entries) => {
                entries.iter().find(|(key, _)| key.value == step).map(|(key, item)| (key.referenced.line(), item))
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Node, E> { Ok(Node::Scalar(value.into())) })*
    };
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(if value.is_finite() { Node::Scalar(value.into()) } else { Node::NonFinite })
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Node::Sequence)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
