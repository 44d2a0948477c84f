//! What a pool changes in the containers of its copies.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::EnvVarSource, apimachinery::pkg::util::intstr::IntOrString};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    image::{self, Component},
    render::object_at,
};

const MAX_EDITS: usize = 64;

/// What differs in this pool. The entries of each list take effect in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Overrides {
    /// If neither this nor the Deployment gives a number, it is left to an autoscaler.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = i32::MAX))]
    pub replicas: Option<u32>,
    /// Merged into the pods' own node selector.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "!('gatefold.dev/pool' in self)",
        "message": "gatefold.dev/pool is set from the pool's name",
    }]))]
    pub node_selector: Option<BTreeMap<String, String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_EDITS))]
    images: Option<Vec<ImageEdit>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_EDITS))]
    command: Option<Vec<WordsEdit>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_EDITS))]
    args: Option<Vec<WordsEdit>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_EDITS))]
    env: Option<Vec<EnvEdit>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = MAX_EDITS))]
    resources: Option<Vec<ResourcesEdit>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    Add,
    Remove,
    #[default]
    Replace,
}

/// Add appends text to the component.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields, extend("x-kubernetes-validations" = [
    {
        "rule": "(self.operator == 'Remove') != (has(self.value) && self.value != '')",
        "message": "Add and Replace need a value, and Remove takes none",
    },
    {
        "rule": "self.operator != 'Remove' || self.component != 'Repository'",
        "message": "an image cannot do without its Repository",
    },
]))]
pub struct ImageEdit {
    /// If left out, every container but the init containers.
    #[serde(skip_serializing_if = "Option::is_none")]
    container: Option<String>,
    component: Component,
    #[serde(default)]
    operator: Operator,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255))]
    value: Option<String>,
}

/// Add appends the words, Remove drops every equal word, and Replace sets the whole list.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct WordsEdit {
    container: String,
    #[serde(default)]
    operator: Operator,
    value: Vec<String>,
}

/// Add appends new variables, Remove drops them by name, and Replace sets them in place or else appends them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct EnvEdit {
    container: String,
    #[serde(default)]
    operator: Operator,
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    value: Vec<Variable>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
struct Variable {
    #[schemars(length(min = 1))]
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<EnvVarSource>")]
    value_from: Option<Map<String, Value>>,
}

/// Sets the resources that it names, and keeps the others.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct ResourcesEdit {
    container: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<BTreeMap<String, IntOrString>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    requests: Option<BTreeMap<String, IntOrString>>,
}

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    Image(&'a ImageEdit),
    Words(&'static str, &'a WordsEdit),
    Env(&'a EnvEdit),
    Resources(&'a ResourcesEdit),
}

impl Overrides {
    /// Each with the name of its list and its index there.
    pub(super) fn edits(&self) -> impl Iterator<Item = (&'static str, usize, Edit<'_>)> {
        fn list<'a, T>(
            name: &'static str,
            items: &'a Option<Vec<T>>,
            edit: fn(&'a T) -> Edit<'a>,
        ) -> impl Iterator<Item = (&'static str, usize, Edit<'a>)> {
            items.iter().flatten().enumerate().map(move |(index, item)| (name, index, edit(item)))
        }
        list("images", &self.images, Edit::Image)
            .chain(list("command", &self.command, |edit| Edit::Words("command", edit)))
            .chain(list("args", &self.args, |edit| Edit::Words("args", edit)))
            .chain(list("env", &self.env, Edit::Env))
            .chain(list("resources", &self.resources, Edit::Resources))
    }
}

impl<'a> Edit<'a> {
    pub fn container(self) -> Option<&'a str> {
        match self {
            Self::Image(edit) => edit.container.as_deref(),
            Self::Words(_, WordsEdit { container, .. })
            | Self::Env(EnvEdit { container, .. })
            | Self::Resources(ResourcesEdit { container, .. }) => Some(container),
        }
    }

    pub fn apply(self, container: &mut Map<String, Value>) -> Result<(), String> {
        match self {
            Self::Image(edit) => {
                let old = container.get("image").and_then(Value::as_str).ok_or("the container has no image")?;
                let new = image::edit(old, edit.component, edit.operator, edit.value.as_deref())?;
                container.insert("image".to_owned(), new.into());
                Ok(())
            }
            Self::Words(field, edit) => edit_list(container, field, |words| {
                edit.apply(words);
                Ok(())
            }),
            Self::Env(edit) => edit_list(container, "env", |variables| edit.apply(variables)),
            Self::Resources(edit) => {
                for (field, amounts) in [("limits", &edit.limits), ("requests", &edit.requests)] {
                    for (resource, amount) in amounts.iter().flatten() {
                        object_at(container, &["resources", field])?.insert(resource.clone(), json!(amount));
                    }
                }
                Ok(())
            }
        }
    }
}

impl WordsEdit {
    fn apply(&self, words: &mut Vec<Value>) {
        let given = self.value.iter().map(|word| Value::from(word.as_str()));
        match self.operator {
            Operator::Add => words.extend(given),
            Operator::Remove => words.retain(|word| !self.value.iter().any(|unwanted| word == unwanted)),
            Operator::Replace => *words = given.collect(),
        }
    }
}

impl EnvEdit {
    fn apply(&self, variables: &mut Vec<Value>) -> Result<(), String> {
        for variable in &self.value {
            let is_same = |other: &Value| other["name"] == variable.name;
            let place = variables.iter().position(is_same);
            if self.operator == Operator::Add && place.is_some() {
                return Err(format!("the variable {} is already set; use Replace", variable.name));
            }
            variables.retain(|other| !is_same(other));
            if self.operator != Operator::Remove {
                // The place matters, since $(NAME) sees only the variables before it.
                variables.insert(place.unwrap_or(variables.len()), json!(variable));
            }
        }
        Ok(())
    }
}

/// An empty list is left out, as the API server would store it.
fn edit_list(
    container: &mut Map<String, Value>,
    field: &str,
    edit: impl FnOnce(&mut Vec<Value>) -> Result<(), String>,
) -> Result<(), String> {
    let mut items = match container.remove(field) {
        Some(Value::Array(items)) => items,
        None | Some(Value::Null) => Vec::new(),
        Some(_) => return Err(format!("the container's {field} must be a list")),
    };
    edit(&mut items)?;
    if !items.is_empty() {
        container.insert(field.to_owned(), items.into());
    }
    Ok(())
}
