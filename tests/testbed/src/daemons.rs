//! Gatefold's daemons as plain processes, wired as its chart wires their pods.

use std::{
    fs,
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    checkout,
    cluster::{Cluster, NODE, Pki},
    kubectl::Kubectl,
    manifest::Pod,
    net::{self, free_address},
    process::{self, Process},
    proxy::{Backend, Proxy},
    sandbox::Sandbox,
    wait::{eventually, eventually_eq},
};

pub const SYSTEM_NAMESPACE: &str = "gatefold-system";
pub const MODE_ANNOTATION: &str = "fpga.intel.com/device-plugin-mode";
/// The pods of a namespace with this label skip the testbed's webhook configurations.
pub const UNADMITTED_LABEL: &str = "gatefold.test/unadmitted";
/// The service account whose tokens the daemons and grpcurl use. It may do anything.
const ACCOUNT: &str = "trusted";

const ASKS_FOR_AN_FPGA: &str = "
(object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : [])).exists(c,
  has(c.resources) && [
    has(c.resources.limits) ? c.resources.limits : {},
    has(c.resources.requests) ? c.resources.requests : {}
  ].exists(list, list.exists(name,
    ['fpga.intel.com/', 'gatefold.dev/', 'cards.gatefold.dev/', 'intel.com/fpga-'].exists(domain, name.startsWith(domain)))))";

/// How many of each central daemon run, and with what further flags.
#[derive(Clone, Copy)]
pub struct Replicas {
    pub controllers: usize,
    pub webhooks: usize,
    pub controller_flags: &'static [&'static str],
    pub webhook_flags: &'static [&'static str],
}

impl Replicas {
    pub const fn new(controllers: usize, webhooks: usize) -> Self {
        Self { controllers, webhooks, controller_flags: &[], webhook_flags: &[] }
    }
}

/// A [`Process`] with probes and metrics.
pub struct Daemon {
    process: Process,
    pub health: SocketAddr,
}

impl Daemon {
    /// A flag in `more` replaces its namesake in `flags`.
    fn spawn(sandbox: &Sandbox, log_name: &str, program: &str, flags: &[String], more: &[&str]) -> Result<Self> {
        let health = free_address()?;
        let health_flag = format!("--health-listen={health}");
        let kept = flags.iter().filter(|flag| more.iter().all(|other| flag_name(other) != flag_name(flag)));
        let flags: Vec<_> = kept.chain([&health_flag]).map(String::as_str).chain(more.iter().copied()).collect();
        Ok(Self { process: sandbox.spawn(log_name, program, &flags)?, health })
    }

    /// The error says why not.
    pub fn ready(&self) -> Result<()> {
        net::get(self.health, "/readyz").map(drop)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.wait_for("/readyz", || self.ready())
    }

    /// See [`net::metric`].
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        net::metric(self.health, name, labels)
    }

    pub fn wait_for_metric(&self, name: &str, labels: &[(&str, &str)], value: f64) -> Result<()> {
        eventually_eq(&format!("{name} {labels:?}"), value, || self.metric(name, labels))
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// The replicas of one daemon, behind the proxy that stands in for their Service.
pub struct Service {
    pub replicas: Vec<Daemon>,
    /// Where each replica serves.
    pub addresses: Vec<SocketAddr>,
    pub proxy: Proxy,
}

impl Service {
    fn start(count: usize, spawn: impl Fn(usize, SocketAddr) -> Result<Daemon>) -> Result<Self> {
        let addresses = (0..count).map(|_| free_address()).collect::<Result<Vec<_>>>()?;
        let replicas = (0..count).map(|index| spawn(index, addresses[index])).collect::<Result<Vec<_>>>()?;
        replicas.iter().try_for_each(Daemon::wait_until_ready)?;
        let backend = |(replica, &address): (&Daemon, _)| Backend { address, health: Some(replica.health) };
        let proxy = Proxy::start(replicas.iter().zip(&addresses).map(backend).collect())?;
        Ok(Self { replicas, addresses, proxy })
    }

    pub fn kill_all(&self) -> Result<()> {
        self.replicas.iter().try_for_each(|replica| replica.kill())
    }

    /// Brings back whatever was stopped, paused or swallowed, and waits until all replicas are ready.
    pub fn revive(&self) -> Result<()> {
        self.proxy.restore();
        self.replicas.iter().try_for_each(|replica| replica.revive())?;
        self.replicas.iter().try_for_each(Daemon::wait_until_ready)
    }
}

pub struct Gatefold {
    agents: Mutex<Vec<(String, Arc<Daemon>)>>,
    pub webhooks: Service,
    pub controllers: Service,
    /// The agents' `--bitstream-dir`.
    pub bitstreams: PathBuf,
    /// A token that the controller accepts, in a file.
    pub token_file: String,
    sandbox: Arc<Sandbox>,
    system: Kubectl,
    pki: Pki,
    has_kubelet: bool,
}

impl Gatefold {
    pub fn start(sandbox: Arc<Sandbox>, cluster: &Cluster, replicas: Replicas) -> Result<Self> {
        let system = cluster.kube.create_namespace(SYSTEM_NAMESPACE)?;
        system.run(&["apply", "--server-side", &format!("--filename={}", checkout("deploy/crds").display())])?;
        system.run(&["create", "serviceaccount", ACCOUNT])?;
        let subject = format!("--serviceaccount={SYSTEM_NAMESPACE}:{ACCOUNT}");
        system.run(&["create", "clusterrolebinding", ACCOUNT, "--clusterrole=cluster-admin", &subject])?;
        let established = ["wait", "--for=condition=Established", "crd", "--all"];
        eventually("the CRDs to be served", || system.run(&established))?;
        let token_file = sandbox.write("token", token(&system, &[])?)?;

        let pki = &cluster.pki;
        let controllers = Service::start(replicas.controllers, |index, address| {
            let flags = controller_flags(&system, pki, address);
            let name = format!("gatefold-controller-{index}");
            Daemon::spawn(&sandbox, &name, "gatefold-controller", &flags, replicas.controller_flags)
        })?;
        let webhooks = Service::start(replicas.webhooks, |index, address| {
            let flags = webhook_flags(&controllers, pki, &token_file, address);
            let name = format!("gatefold-webhook-{index}");
            Daemon::spawn(&sandbox, &name, "gatefold-webhook", &flags, replicas.webhook_flags)
        })?;

        let gatefold = Self {
            agents: Mutex::default(),
            webhooks,
            controllers,
            bitstreams: sandbox.folder.join("bitstreams"),
            token_file,
            sandbox,
            system,
            pki: pki.clone(),
            has_kubelet: cluster.node().is_ok(),
        };
        fs::create_dir(&gatefold.bitstreams)?;
        if replicas.webhooks > 0 {
            gatefold.register_webhooks()?;
        }
        Ok(gatefold)
    }

    /// Starts an agent that lasts until the test ends, without waiting for it.
    ///
    /// Only [`NODE`] has a kubelet, if the cluster has a node at all. For any other name a bare Node object
    /// is made, whose agent can still report its cards.
    pub fn start_agent(&self, node: &str, host_root: &Path, mode: &str, more_flags: &[&str]) -> Result<Arc<Daemon>> {
        let home = self.sandbox.path(&format!("agents/{node}"));
        let kubelet = if self.has_kubelet && node == NODE {
            "/var/lib/kubelet".to_owned()
        } else {
            self.system.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}))?;
            fs::create_dir_all(format!("{home}/device-plugins"))?;
            home.clone()
        };
        let token = self.token(&["--bound-object-kind=Node", &format!("--bound-object-name={node}")])?;
        let token_file = self.sandbox.write(&format!("agents/{node}/token"), token)?;
        let mut flags = client_flags(&self.controllers, &self.pki.ca, &token_file);
        flags.extend([
            format!("--mode={mode}"),
            // As Intel's manifests spell it. The chart's pods have two dashes.
            format!("-node-name={node}"),
            format!("--host-root={}", host_root.display()),
            format!("--state-dir={home}/state"),
            format!("--device-plugin-dir={kubelet}/device-plugins"),
            format!("--pod-resources-socket={kubelet}/pod-resources/kubelet.sock"),
            format!("--bitstream-dir={}", self.bitstreams.display()),
        ]);
        let name = format!("gatefold-agent-{node}");
        let agent = Arc::new(Daemon::spawn(&self.sandbox, &name, "gatefold-agent", &flags, more_flags)?);
        self.agents.lock().push((node.to_owned(), agent.clone()));
        Ok(agent)
    }

    /// Starts a controller outside the Service, which lasts until it is dropped, without waiting for it.
    pub fn extra_controller(&self, address: SocketAddr, more_flags: &[&str]) -> Result<Daemon> {
        let flags = controller_flags(&self.system, &self.pki, address);
        Daemon::spawn(
            &self.sandbox,
            &format!("gatefold-controller-{}", address.port()),
            "gatefold-controller",
            &flags,
            more_flags,
        )
    }

    /// As [`Self::extra_controller`], for a webhook.
    pub fn extra_webhook(&self, address: SocketAddr, more_flags: &[&str]) -> Result<Daemon> {
        let flags = webhook_flags(&self.controllers, &self.pki, &self.token_file, address);
        Daemon::spawn(
            &self.sandbox,
            &format!("gatefold-webhook-{}", address.port()),
            "gatefold-webhook",
            &flags,
            more_flags,
        )
    }

    /// Overrides a node's mode with its annotation, for the rest of the test.
    pub fn set_mode(&self, node: &str, mode: &str) -> Result<()> {
        self.system.run(&["annotate", "--overwrite", "node", node, &format!("{MODE_ANNOTATION}={mode}")]).map(drop)
    }

    /// A token for the audience `gatefold`, with further flags of `kubectl create token`.
    pub fn token(&self, flags: &[&str]) -> Result<String> {
        token(&self.system, flags)
    }

    /// Calls a method such as `gatefold.v1.Mappings/List` on any controller, and returns its one reply.
    pub fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let token = fs::read_to_string(&self.token_file)?;
        let reply =
            self.grpcurl(self.controllers.proxy.address, Some(&token), &["-d", &request.to_string()], &[method])?;
        Ok(serde_json::from_str(&reply)?)
    }

    /// Runs `grpcurl FLAGS ADDRESS WORDS` over TLS, with no .proto file.
    pub fn grpcurl(&self, address: SocketAddr, token: Option<&str>, flags: &[&str], words: &[&str]) -> Result<String> {
        let mut command = process::command("grpcurl")?;
        command.args(["-cacert", &self.pki.ca, "-max-time", "30"]);
        if let Some(token) = token {
            command.args(["-H", &format!("authorization: Bearer {}", token.trim())]);
        }
        command.args(flags).arg(address.to_string()).args(words);
        process::output(&mut command, "").with_context(|| format!("grpcurl {}", words.join(" ")))
    }

    /// Brings back the central daemons.
    pub fn revive(&self) -> Result<()> {
        self.controllers.revive()?;
        self.webhooks.revive()
    }

    /// Removes the agents with their state and bitstreams.
    pub fn reset(&self) -> Result<()> {
        for (node, agent) in self.agents.lock().drain(..) {
            agent.kill()?;
            if self.has_kubelet && node == NODE {
                self.system.run(&["annotate", "node", NODE, &format!("{MODE_ANNOTATION}-")])?;
                self.wait_until_no_card_is_offered()?;
            } else {
                self.system.run(&["delete", "node", &node, "--ignore-not-found"])?;
            }
            self.system.run(&["delete", "fpganode", &node, "--ignore-not-found"])?;
        }
        for folder in [&self.sandbox.folder.join("agents"), &self.bitstreams] {
            if folder.exists() {
                fs::remove_dir_all(folder)?;
            }
            fs::create_dir(folder)?;
        }
        Ok(())
    }

    /// Or the next test would take the old agent's devices for its own.
    fn wait_until_no_card_is_offered(&self) -> Result<()> {
        eventually("kubelet to withdraw the agent's devices", || {
            let node = self.system.get(&format!("node/{NODE}"))?;
            let allocatable = node["status"]["allocatable"].as_object().context("the node has no resources")?;
            ensure!(allocatable.iter().all(|(name, count)| !name.contains('/') || count == "0"), "{allocatable:?}");
            Ok(())
        })
    }

    fn register_webhooks(&self) -> Result<()> {
        // The mutating webhook is called first, so it would hide whether the other is in force.
        for configuration in webhook_configurations(self.webhooks.proxy.address, &self.pki.ca)? {
            let name = configuration["webhooks"][0]["name"].to_string();
            self.system.apply(&configuration)?;
            eventually(&format!("the API server to call {name}"), || {
                let refusal = self.system.refusal(&Pod::requesting("probe", "no-such-mapping"))?;
                ensure!(refusal.contains(&format!("{name} denied the request")), "{refusal}");
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// The validating and the mutating configuration, for a webhook at `address`.
pub fn webhook_configurations(address: SocketAddr, ca_file: &str) -> Result<[Value; 2]> {
    let ca = BASE64_STANDARD.encode(fs::read(ca_file)?);
    let configuration = |kind: &str, name: &str, path: &str| {
        json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "gatefold"},
            "webhooks": [{
                "name": name,
                "clientConfig": {"url": format!("https://{address}{path}"), "caBundle": ca},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
                "matchConditions": [{"name": "asks-for-an-fpga", "expression": ASKS_FOR_AN_FPGA}],
                "namespaceSelector": {"matchExpressions": [{"key": UNADMITTED_LABEL, "operator": "DoesNotExist"}]},
                "failurePolicy": "Fail",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }],
        })
    };
    let validating = configuration("ValidatingWebhookConfiguration", "validate.gatefold.dev", "/validate-pods");
    let mut mutating = configuration("MutatingWebhookConfiguration", "translate.gatefold.dev", "/pods");
    mutating["webhooks"][0]["reinvocationPolicy"] = "IfNeeded".into();

    Ok([validating, mutating])
}

fn token(system: &Kubectl, flags: &[&str]) -> Result<String> {
    system.run(&[&["create", "token", ACCOUNT, "--audience=gatefold", "--duration=24h"], flags].concat())
}

fn client_flags(controllers: &Service, ca: &str, token_file: &str) -> Vec<String> {
    vec![
        format!("--controller=https://{}", controllers.proxy.address),
        format!("--controller-ca={ca}"),
        format!("--token-file={token_file}"),
    ]
}

fn controller_flags(system: &Kubectl, pki: &Pki, address: SocketAddr) -> Vec<String> {
    vec![
        // These two as Intel's manifests spell them.
        "-leader-elect".into(),
        format!("-kubeconfig={}", system.kubeconfig),
        format!("--namespace={SYSTEM_NAMESPACE}"),
        format!("--listen={address}"),
        format!("--cert-dir={}", pki.folder),
    ]
}

fn webhook_flags(controllers: &Service, pki: &Pki, token_file: &str, address: SocketAddr) -> Vec<String> {
    let mut flags = client_flags(controllers, &pki.ca, token_file);
    flags.push(format!("--bind-address={}", address.ip()));
    flags.push(format!("--port={}", address.port()));
    flags.push(format!("--cert-dir={}", pki.folder));
    flags
}

fn flag_name(flag: &str) -> &str {
    flag.split_once('=').map_or(flag, |(name, _)| name).trim_start_matches('-')
}
