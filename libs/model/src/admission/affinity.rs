//! Keeps a pod away from nodes that advertise its region under the other mode.
//!
//! The requirement is `NotIn`, so a node that an autoscaler has yet to start, and that has no label, still fits.

use serde_json::{Value, json};

use super::Operation;
use crate::{
    mode::{MODE_LABEL, Mode},
    pod::{Spec, Term},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub fn avoid(spec: &Spec, modes: &[Mode], patch: &mut Vec<Operation>) {
    if modes.is_empty() {
        return;
    }
    let requirement = || json!({"key": MODE_LABEL, "operator": "NotIn", "values": modes});
    let selector = || json!({"nodeSelectorTerms": [{"matchExpressions": [requirement()]}]});
    let mut add =
        |path: &str, value: Value| patch.push(Operation::Add { path: ["/spec/affinity", path].concat(), value });

    let Some(affinity) = &spec.affinity else { return add("", json!({"nodeAffinity": {REQUIRED: selector()}})) };
    let Some(node) = &affinity.node_affinity else { return add("/nodeAffinity", json!({REQUIRED: selector()})) };
    let Some(required) = &node.required else { return add(&format!("/nodeAffinity/{REQUIRED}"), selector()) };
    // Terms are alternatives, so each of them needs the requirement.
    for (index, term) in required.terms.iter().flatten().enumerate() {
        if matches_no_node(term) || modes.iter().all(|mode| avoids(term, *mode)) {
            continue;
        }
        let path = format!("/nodeAffinity/{REQUIRED}/nodeSelectorTerms/{index}/matchExpressions");
        match term.match_expressions {
            Some(_) => add(&format!("{path}/-"), requirement()),
            None => add(&path, json!([requirement()])),
        }
    }
}

/// An empty term selects nothing. With a requirement added, it would select nearly everything.
fn matches_no_node(term: &Term) -> bool {
    term.match_expressions.as_ref().is_none_or(Vec::is_empty) && term.match_fields.as_ref().is_none_or(Vec::is_empty)
}

fn avoids(term: &Term, mode: Mode) -> bool {
    term.match_expressions.iter().flatten().any(|requirement| {
        &*requirement.key == MODE_LABEL
            && &*requirement.operator == "NotIn"
            && requirement.values.iter().flatten().any(|value| &**value == mode.as_str())
    })
}
