//! YAML parsed into a tree in which each value knows its place in the file.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

pub enum Node {
    Scalar(Value),
    /// Looks like a number that JSON cannot hold, such as the commit `12e4567`. kubectl takes it as a string.
    NonFinite,
    Sequence(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

/// The documents of `text`, without the empty ones. Scalars are typed as kubectl types them: `0644` is octal.
pub fn parse(text: &str) -> Result<Vec<Spanned<Node>>, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        // The size of the file already bounds the number of documents.
        budget: serde_saphyr::budget! { max_documents: usize::MAX, max_nodes: 2_000_000, max_events: 4_000_000 },
    };
    serde_saphyr::from_multiple_with_options(text, options)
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

pub fn as_written<'a>(node: &Spanned<Node>, text: &'a str) -> Option<&'a str> {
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
