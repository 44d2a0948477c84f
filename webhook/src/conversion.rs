//! `ConversionReview`, between `fpga.intel.com/v1` and v2. It needs no table.

use gatefold_model::legacy::{self, LegacyMode};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired: String,
    objects: Vec<Value>,
}

/// Gives the outcome and the reply. The error is for a review that is malformed.
pub fn answer(body: &[u8], mode: LegacyMode) -> Result<(&'static str, Vec<u8>), String> {
    let Request { uid, desired, mut objects } =
        serde_json::from_slice::<Review>(body).map_err(|error| error.to_string())?.request;
    let (outcome, response) = match objects.iter_mut().try_for_each(|object| legacy::convert(object, &desired, mode)) {
        Ok(()) => ("translated", json!({"uid": uid, "result": {"status": "Success"}, "convertedObjects": objects})),
        Err(message) => ("refused", json!({"uid": uid, "result": {"status": "Failure", "message": message}})),
    };
    let reply = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response});
    Ok((outcome, reply.to_string().into()))
}
