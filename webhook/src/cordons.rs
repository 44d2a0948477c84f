//! Stamps each cordon with the time at which it was added. CEL has no clock, so this takes a webhook.

use std::time::SystemTime;

use gatefold_model::admission::{Operation, Translation};
use serde::Deserialize;

use crate::review;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    object: Option<Node>,
    old_object: Option<Node>,
}

#[derive(Default, Deserialize)]
struct Node {
    spec: Option<Spec>,
}

#[derive(Deserialize)]
struct Spec {
    cordons: Option<Vec<Cordon>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cordon {
    pci_address: Option<String>,
    since: Option<String>,
}

/// Gives the outcome and the reply. The error is for a review that is malformed.
pub fn answer(body: &[u8], now: SystemTime) -> Result<(&'static str, Vec<u8>), String> {
    let Request { uid, object, old_object } =
        serde_json::from_slice::<Review>(body).map_err(|error| error.to_string())?.request;
    let [new, old] = [object, old_object].map(|node| node.and_then(|node| node.spec?.cordons).unwrap_or_default());
    let patch = stamps(&new, &old, &humantime::format_rfc3339_seconds(now).to_string());
    let outcome = if patch.is_empty() { "allowed" } else { "translated" };
    Ok((outcome, review::reply(&uid, &Ok(Translation { patch, warning: None })).map_err(|error| error.to_string())?))
}

/// Whatever time the author wrote is overwritten rather than refused, so that a saved manifest can be applied again.
fn stamps(new: &[Cordon], old: &[Cordon], now: &str) -> Vec<Operation> {
    let stamp = |(index, cordon): (usize, &Cordon)| {
        let earlier = old.iter().find(|earlier| earlier.pci_address == cordon.pci_address);
        let since = earlier.and_then(|earlier| earlier.since.as_deref()).unwrap_or(now);
        (cordon.since.as_deref() != Some(since))
            .then(|| Operation::Add { path: format!("/spec/cordons/{index}/since"), value: since.into() })
    };
    new.iter().enumerate().filter_map(stamp).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_cordon_gets_the_present_and_an_old_one_keeps_its_time() {
        let cordon =
            |address: &str, since: &str| Cordon { pci_address: Some(address.into()), since: Some(since.into()) };
        let set =
            |index, since: &str| Operation::Add { path: format!("/spec/cordons/{index}/since"), value: since.into() };
        let old = [cordon("a", "monday"), cordon("b", "tuesday")];
        let new = [cordon("c", "forged"), cordon("b", "forged"), cordon("a", "monday")];
        assert_eq!(stamps(&new, &old, "now"), [set(0, "now"), set(1, "tuesday")]);
    }
}
