//! A steady stream of FPGA pods through admission, every answer checked.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::{
    Testbed,
    ids::{ARRIA10, NLB0, NLB0_RESOURCE},
    manifest::{Pod, function},
    net,
    process::Process,
    wait::{consistently, eventually},
};

const PAUSE: Duration = Duration::from_millis(150);

pub struct Admissions {
    /// `kubectl proxy`, since a kubectl for each pod would be too slow to catch a short fault.
    _proxy: Process,
    url: String,
    client: ureq::Agent,
}

impl Admissions {
    /// Creates the mapping `nlb0` in the test's namespace, and waits until pods may ask for it.
    pub fn prepare(bed: &Testbed) -> Result<Self> {
        let address = net::free_address()?;
        let flags = ["proxy", "--kubeconfig", &bed.kube.kubeconfig, &format!("--port={}", address.port())];
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let admissions = Self {
            _proxy: bed.sandbox.spawn("kubectl-proxy", "kubectl", &flags)?,
            url: format!("http://{address}/api/v1/namespaces/{}/pods?dryRun=All", bed.kube.namespace),
            client: config.timeout_global(Some(Duration::from_secs(40))).build().into(),
        };
        eventually("the mapping to be stored", || bed.kube.apply(&function("nlb0", ARRIA10, NLB0, "af")))?;
        // Several in a row, to reach every replica.
        eventually("admission to work", || consistently(PAUSE * 5, "a pod is translated", || admissions.translated()))?;
        Ok(admissions)
    }

    /// Runs `disruption`, and fails if any admission before, during or just after it fails or is wrong.
    pub fn throughout<T>(&self, disruption: impl FnOnce() -> Result<T>) -> Result<T> {
        /// Ends the streams even if an assertion panics.
        struct Stop<'a>(&'a AtomicBool);

        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }

        let (start, stopped) = (Instant::now(), AtomicBool::new(false));
        let stream = |check: fn(&Self) -> Result<()>| -> Result<u32> {
            let mut count = 0;
            loop {
                let is_last = stopped.load(Ordering::Relaxed);
                check(self).with_context(|| format!("admission {count} went wrong after {:.1?}", start.elapsed()))?;
                count += 1;
                if is_last {
                    return Ok(count);
                }
                thread::sleep(PAUSE);
            }
        };
        thread::scope(|scope| {
            let streams = [scope.spawn(|| stream(Self::translated)), scope.spawn(|| stream(Self::refused))];
            let stop = Stop(&stopped);
            let outcome = disruption();
            drop(stop);
            let [translated, refused] =
                streams.map(|stream| stream.join().map_err(|_| anyhow!("a stream panicked"))?);
            print!("[{} translated and {} refused in {:.0?}] ", translated?, refused?, start.elapsed());
            outcome
        })
    }

    fn translated(&self) -> Result<()> {
        let reply = self.create("nlb0")?;
        let limits = &reply["spec"]["containers"][0]["resources"]["limits"];
        ensure!(*limits == json!({NLB0_RESOURCE: "1"}), "a pod with a mapping got {reply}");
        Ok(())
    }

    fn refused(&self) -> Result<()> {
        let reply = self.create("unmapped")?;
        let message = reply["message"].as_str().unwrap_or_default();
        ensure!(
            message.contains("denied the request") && message.contains("unmapped"),
            "a pod without one got {reply}"
        );
        Ok(())
    }

    fn create(&self, resource: &str) -> Result<Value> {
        let request = self.client.post(&self.url).content_type("application/json");
        let body = request.send(Pod::requesting("probe", resource).0.to_string())?.body_mut().read_to_string()?;
        serde_json::from_str(&body).with_context(|| format!("the answer is {body:?}"))
    }
}
