//! Requests straight to one replica. curl makes them, so the client shares no code with the server.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Testbed, manifest::Pod, process};

pub struct Https {
    address: SocketAddr,
    ca_file: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// `1.1` or `2`.
    pub version: String,
    pub body: String,
}

impl Https {
    pub fn new(bed: &Testbed, address: SocketAddr) -> Self {
        Self::trusting(&bed.cluster.pki.ca, address)
    }

    pub fn trusting(ca_file: &str, address: SocketAddr) -> Self {
        Self { address, ca_file: ca_file.to_owned() }
    }

    /// Posts on a new connection, with further flags of curl.
    pub fn post(&self, path: &str, body: &str, flags: &[&str]) -> Result<Reply> {
        let mut curl = process::command("curl")?;
        curl.args(["--disable", "--silent", "--show-error", "--max-time", "60", "--cacert", &self.ca_file]);
        curl.args(["--header", "content-type: application/json", "--data-binary", "@-"]);
        curl.args(["--write-out", "\n%{http_version} %{http_code}"]).args(flags);
        let output = process::output(curl.arg(format!("https://{}{path}", self.address)), body)?;
        let (body, summary) = output.rsplit_once('\n').context("curl printed no summary")?;
        let (version, status) = summary.split_once(' ').context("curl printed no status")?;
        Ok(Reply { status: status.parse()?, version: version.to_owned(), body: body.to_owned() })
    }

    /// The mutating webhook's `response` to a review, with its patch decoded.
    pub fn mutate(&self, review: &Value) -> Result<Value> {
        let reply = self.post("/pods", &review.to_string(), &[])?;
        ensure!(reply.status == 200, "HTTP {}: {}", reply.status, reply.body);
        let mut response = serde_json::from_str::<Value>(&reply.body)?["response"].take();
        if let Some(patch) = response["patch"].as_str() {
            response["patch"] = serde_json::from_slice(&BASE64_STANDARD.decode(patch)?)?;
        }
        Ok(response)
    }
}

/// The `AdmissionReview` for creating a pod in the test's namespace.
pub fn review(bed: &Testbed, pod: &Pod) -> Value {
    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "request": {
            "uid": "a-review",
            "kind": {"group": "", "version": "v1", "kind": "Pod"},
            "operation": "CREATE",
            "namespace": bed.kube.namespace,
            "object": pod,
        },
    })
}
