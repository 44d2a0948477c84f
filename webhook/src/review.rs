//! `AdmissionReview`, as far as this webhook reads and writes it.

use base64::{Engine, engine::general_purpose::STANDARD};
use gatefold_model::{
    admission::Translation,
    pod::{Spec, Text},
};
use serde::{Deserialize, Serialize, de::IgnoredAny};

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Review<'a, O> {
    #[serde(borrow)]
    api_version: Text<'a>,
    kind: Text<'a>,
    request: Request<'a, O>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<'a, O> {
    #[serde(borrow)]
    uid: Text<'a>,
    kind: GroupKind<'a>,
    operation: Text<'a>,
    #[serde(default)]
    namespace: Text<'a>,
    object: Option<O>,
}

#[derive(Deserialize)]
struct GroupKind<'a> {
    #[serde(borrow, default)]
    group: Text<'a>,
    kind: Text<'a>,
}

#[derive(Deserialize)]
struct Object<'a> {
    #[serde(borrow)]
    spec: Spec<'a>,
}

impl<'a, O: Deserialize<'a>> Request<'a, O> {
    fn parse(json: &'a str) -> Result<Self, String> {
        let review: Review<O> = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if (&*review.api_version, &*review.kind) != (API_VERSION, KIND) {
            return Err(format!("it is not an {KIND} of {API_VERSION}"));
        }
        Ok(review.request)
    }

    fn creates_pod(&self) -> bool {
        (&*self.operation, &*self.kind.group, &*self.kind.kind) == ("CREATE", "", "Pod")
    }
}

/// What the API server wants to know.
pub struct Question<'a> {
    pub uid: Text<'a>,
    pub namespace: Text<'a>,
    /// `None` unless a pod is being created. Anything else is allowed as it is, so that a pod can always be deleted.
    pub new_pod: Option<Spec<'a>>,
}

impl<'a> Question<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, String> {
        // Checked once here, which is quicker than the parser checking each string.
        let json = std::str::from_utf8(body).map_err(|error| error.to_string())?;
        match Request::<Object>::parse(json) {
            Ok(request) if !request.creates_pod() => {
                Ok(Self { uid: request.uid, namespace: request.namespace, new_pod: None })
            }
            Ok(Request { object: None, .. }) => Err("request.object is missing".to_owned()),
            Ok(Request { namespace, .. }) if namespace.is_empty() => Err("request.namespace is missing".to_owned()),
            Ok(Request { uid, namespace, object, .. }) => {
                Ok(Self { uid, namespace, new_pod: object.map(|pod| pod.spec) })
            }
            // The object may have failed to parse only because it is not a pod.
            Err(error) => match Request::<IgnoredAny>::parse(json) {
                Ok(other) if !other.creates_pod() => {
                    Ok(Self { uid: other.uid, namespace: other.namespace, new_pod: None })
                }
                _ => Err(error),
            },
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reply<'a> {
    api_version: &'static str,
    kind: &'static str,
    response: Response<'a>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Response<'a> {
    uid: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    patch_type: Option<&'static str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    warnings: &'a [String],
}

#[derive(Serialize)]
struct Status<'a> {
    code: u16,
    reason: &'static str,
    message: &'a str,
}

/// The body of the reply. The error in `verdict` is the message for the pod's author.
pub fn reply(uid: &str, verdict: &Result<Translation, String>) -> serde_json::Result<Vec<u8>> {
    let mut response = Response { uid, allowed: verdict.is_ok(), ..Response::default() };
    match verdict {
        Ok(Translation { patch, warning }) => {
            response.warnings = warning.as_slice();
            response.patch_type = (!patch.is_empty()).then_some("JSONPatch");
        }
        Err(message) => response.status = Some(Status { code: 403, reason: "Forbidden", message }),
    }
    let json = to_json(&Reply { api_version: API_VERSION, kind: KIND, response })?;
    match verdict {
        Ok(Translation { patch, .. }) if !patch.is_empty() => Ok(with_patch(json, &to_json(patch)?)),
        _ => Ok(json),
    }
}

/// Adds a last field to a reply's response. Base64 needs no escapes, and serde would search all of it for them.
fn with_patch(mut reply: Vec<u8>, patch: &[u8]) -> Vec<u8> {
    reply.truncate(reply.len().saturating_sub("}}".len()));
    reply.extend(br#","patch":""#);
    reply.extend(STANDARD.encode(patch).as_bytes());
    reply.extend(br#""}}"#);
    reply
}

/// Starts with room for a usual patch, which `serde_json::to_vec` would move four times as it grows.
fn to_json(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut json = Vec::with_capacity(2048);
    serde_json::to_writer(&mut json, value).map(|()| json)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn review(operation: &str, kind: &str, object: Value) -> Vec<u8> {
        let request =
            json!({"uid": "u", "namespace": "n", "operation": operation, "kind": {"kind": kind}, "object": object});
        json!({"apiVersion": API_VERSION, "kind": KIND, "request": request}).to_string().into()
    }

    #[test]
    fn only_the_creation_of_a_pod_is_judged() {
        let is_judged = |body: Vec<u8>| Question::parse(&body).unwrap().new_pod.is_some();
        assert!(is_judged(review("CREATE", "Pod", json!({"spec": {}}))));
        assert!(!is_judged(review("UPDATE", "Pod", json!({"spec": {}}))));
        assert!(!is_judged(review("DELETE", "Pod", Value::Null)));
        assert!(!is_judged(review("CREATE", "Binding", json!({"target": {}}))));
    }

    #[test]
    fn a_patch_is_a_field_of_the_response_beside_any_warning() {
        let patch = vec![gatefold_model::admission::Operation::Remove { path: "/a\"b".into() }];
        let reply = reply("u\"", &Ok(Translation { patch, warning: Some("careful".into()) })).unwrap();
        let patch = STANDARD.encode(r#"[{"op":"remove","path":"/a\"b"}]"#);
        let response =
            json!({"uid": "u\"", "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": ["careful"]});
        let expected = json!({"apiVersion": API_VERSION, "kind": KIND, "response": response});
        assert_eq!(serde_json::from_slice::<Value>(&reply).unwrap(), expected);
    }

    #[test]
    fn a_malformed_review_is_an_error_that_names_the_cause() {
        let quantity = json!({"spec": {"containers": [{"resources": {"limits": {"cpu": []}}}]}});
        for (body, cause) in [
            (Vec::new(), "EOF"),
            (vec![0xff], "utf-8"),
            (
                br#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}"#.to_vec(),
                "missing field `request`",
            ),
            (review("CREATE", "Pod", Value::Null), "request.object is missing"),
            (review("CREATE", "Pod", quantity), "expected a quantity"),
            (format!("{{\"x\": {}", "[".repeat(100_000)).into(), "EOF"),
        ] {
            let error = Question::parse(&body).err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
