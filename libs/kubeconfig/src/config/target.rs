//! Applies client-go's order of precedence: flags, then kubeconfigs, then a pod's service account.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use super::file::{Cluster, Kubeconfig, User, is_set, show};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// kubectl's flags of these names. An empty one is not set.
#[derive(Clone, Default)]
pub struct Overrides {
    pub kubeconfig: PathBuf,
    pub context: String,
    pub cluster: String,
    pub user: String,
    pub namespace: String,
    pub server: String,
    pub tls_server_name: String,
    pub certificate_authority: PathBuf,
    pub insecure_skip_tls_verify: bool,
    pub client_certificate: PathBuf,
    pub client_key: PathBuf,
    pub token: String,
    pub username: String,
    pub password: String,
    pub as_user: String,
    pub as_uid: String,
    pub as_groups: Vec<String>,
    pub as_user_extra: BTreeMap<String, Vec<String>>,
}

/// A server, a user and a namespace.
pub struct Target {
    pub namespace: String,
    pub(crate) cluster: Cluster,
    pub(crate) user: User,
    /// Where the cluster and the user came from, for a credential that kubectl renews in its file.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) context_name: String,
    pub(crate) cluster_name: String,
    pub(crate) user_name: String,
}

/// What a target depends on besides the flags.
pub(super) struct Environment<'a> {
    pub variables: &'a dyn Fn(&str) -> Option<OsString>,
    pub home: Option<PathBuf>,
    pub service_account: &'a Path,
}

impl Target {
    /// Reads the kubeconfigs and variables that kubectl would.
    pub fn find(flags: &Overrides) -> Result<Self> {
        let environment = Environment {
            variables: &|name| env::var_os(name),
            home: env::home_dir(),
            service_account: Path::new(SERVICE_ACCOUNT),
        };
        Self::find_in(&environment, flags)
    }

    /// Reads one kubeconfig and no variable, so that a daemon with a faulty file does not act on the cluster it runs in.
    pub fn of_file(kubeconfig: &Path) -> Result<Self> {
        let environment = Environment { variables: &|_| None, home: None, service_account: Path::new(SERVICE_ACCOUNT) };
        Self::find_in(&environment, &Overrides { kubeconfig: kubeconfig.to_owned(), ..Overrides::default() })
    }

    pub(super) fn find_in(environment: &Environment, flags: &Overrides) -> Result<Self> {
        let files = environment.kubeconfigs(flags)?;
        let kubeconfig = Kubeconfig::read_all(&files)?;
        let context_name = first_set(&flags.context, &kubeconfig.current_context);
        let context = require("context", &context_name, kubeconfig.context(&context_name))?;
        // Only a name from a flag must exist. What a context lacks may come from other flags.
        let cluster_name = first_set(&flags.cluster, &context.cluster);
        let user_name = first_set(&flags.user, &context.user);
        let mut cluster = require("cluster", &flags.cluster, kubeconfig.cluster(&cluster_name))?;
        let mut user = require("user", &flags.user, kubeconfig.user(&user_name))?;

        if cluster.server.is_empty() && flags.server.is_empty() {
            if let Some(server) = environment.server_of_pod() {
                let folder = environment.service_account;
                cluster = Cluster { server, certificate_authority: folder.join("ca.crt"), ..Cluster::default() };
                let token_file = if flags.token.is_empty() { folder.join("token") } else { PathBuf::new() };
                user = User { token_file, ..User::default() };
            } else if let Some(server) = environment.text("KUBERNETES_MASTER") {
                cluster.server = server;
            } else if cluster_name.is_empty() {
                let files = show(&files, &files);
                bail!("no cluster is chosen in the kubeconfig {files}; give --kubeconfig, --context or --server");
            } else {
                bail!("the kubeconfig has no server for the cluster {cluster_name:?}");
            }
        }
        flags.apply_to_cluster(&mut cluster);
        flags.apply_to_user(&mut user)?;

        let mut namespace = first_set(&flags.namespace, &context.namespace);
        if namespace.is_empty() {
            namespace = environment.namespace_of_pod().unwrap_or_else(|| "default".to_owned());
        }
        Ok(Self { namespace, cluster, user, files, context_name, cluster_name, user_name })
    }
}

impl Environment<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.variables)(name)?.into_string().ok().filter(|value| !value.is_empty())
    }

    fn kubeconfigs(&self, flags: &Overrides) -> Result<Vec<PathBuf>> {
        if is_set(&flags.kubeconfig) {
            let only = vec![flags.kubeconfig.clone()];
            fs::metadata(&flags.kubeconfig)
                .with_context(|| format!("cannot use the kubeconfig {}", show(&only, &only)))?;
            return Ok(only);
        }
        Ok(match (self.variables)("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => env::split_paths(&list).filter(|path| is_set(path)).collect(),
            None => self.home.iter().map(|home| home.join(".kube/config")).collect(),
        })
    }

    /// `None` outside a pod that has a service account's token.
    fn server_of_pod(&self) -> Option<String> {
        let (host, port) = (self.text("KUBERNETES_SERVICE_HOST")?, self.text("KUBERNETES_SERVICE_PORT")?);
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        self.service_account.join("token").is_file().then(|| format!("https://{host}:{port}"))
    }

    fn namespace_of_pod(&self) -> Option<String> {
        self.server_of_pod()?;
        self.text("POD_NAMESPACE").or_else(|| {
            let namespace = fs::read_to_string(self.service_account.join("namespace")).ok()?;
            Some(namespace.trim().to_owned()).filter(|namespace| !namespace.is_empty())
        })
    }
}

impl Overrides {
    fn apply_to_cluster(&self, cluster: &mut Cluster) {
        cluster.server = first_set(&self.server, &cluster.server);
        // The kubeconfig's name is that of its own server.
        if !self.server.is_empty() || !self.tls_server_name.is_empty() {
            cluster.tls_server_name = self.tls_server_name.clone();
        }
        if self.insecure_skip_tls_verify || is_set(&self.certificate_authority) {
            cluster.insecure_skip_tls_verify = self.insecure_skip_tls_verify;
            cluster.certificate_authority = self.certificate_authority.clone();
            cluster.certificate_authority_data.clear();
        }
    }

    fn apply_to_user(&self, user: &mut User) -> Result<()> {
        for (flag, file, data) in [
            (&self.client_certificate, &mut user.client_certificate, &mut user.client_certificate_data),
            (&self.client_key, &mut user.client_key, &mut user.client_key_data),
        ] {
            if is_set(flag) {
                file.clone_from(flag);
                data.clear();
            }
        }
        for (flag, field) in [
            (&self.token, &mut user.token),
            (&self.username, &mut user.username),
            (&self.password, &mut user.password),
            (&self.as_user, &mut user.as_user),
            (&self.as_uid, &mut user.as_uid),
        ] {
            *field = first_set(flag, field);
        }
        if !self.as_groups.is_empty() {
            user.as_groups = self.as_groups.clone();
        }
        user.as_user_extra.extend(self.as_user_extra.clone());

        let has_details = !(user.as_uid.is_empty() && user.as_groups.is_empty() && user.as_user_extra.is_empty());
        ensure!(!has_details || !user.as_user.is_empty(), "a group, UID or extra to act as needs a user; give --as");
        Ok(())
    }
}

fn first_set(first: &str, second: &str) -> String {
    if first.is_empty() { second } else { first }.to_owned()
}

/// An entry that was not `found` is an error if `name` asks for it, and is empty otherwise.
fn require<T: Default>(kind: &str, name: &str, found: Option<T>) -> Result<T> {
    ensure!(found.is_some() || name.is_empty(), "the kubeconfig has no {kind} {name:?}");
    Ok(found.unwrap_or_default())
}
