# For a parent chart's `condition: gatefold.enabled`.
enabled: true

# af, region or regiondevel. The node annotation fpga.intel.com/device-plugin-mode overrides it.
mode: af
# Further resource domains, such as amd.com, that a pod may use only where a mapping resolves to them.
guardedDomains: []
# The same for names that begin with one of these. [amd.com/xilinx_, amd.com/ama_u30] leaves amd.com/gpu alone.
guardedPrefixes: []
# "1.2" or "1.3", for both servers.
tlsMinVersion: "1.3"

image:
  # Images are named <registry>/gatefold/<part>:<tag>. If empty, global.imageRegistry. With neither, nothing is pulled.
  registry: ""
  # The chart's appVersion, if empty.
  tag: ""
  # If empty, IfNotPresent with a registry and Never without.
  pullPolicy: ""
  # Names of Secrets. Those of global.imagePullSecrets are added.
  pullSecrets: []

# Pods run only on nodes of these architectures, unless a part's nodeSelector names one. [] allows any.
architectures: [amd64, arm64]
# For every object and pod.
commonLabels: {}
# Give the controller and the webhook no user or group ID, where the platform assigns them, as OpenShift does.
omitUserIds: false

# GKE admits pods of the two system priority classes only in a namespace that has a quota for them.
priorityQuota:
  # true, false, or auto for wherever the server's version says that it is GKE.
  create: auto
  pods: 20000

log:
  format: text
  verbosity: 0

crds:
  install: true

legacyApi:
  # Also serve fpga.intel.com/v1, and translate intel.com/fpga-<name>.
  enabled: false
  # The mode of v1 functions: preprogrammed or orchestrated. If empty, it follows `mode`.
  mode: ""

faults:
  # Evict a pod once its device has had a fault for this long, such as 1m. The controller then may evict any pod.
  evictAfter: ""
  # How often in 24 hours an agent may rebind an idle card that a load or a reset left disabled.
  # Only a privileged agent can: see agent.privileged.
  autoRecoverTries: 0

placement:
  # Start pods where their function is already loaded. Nodes then have labels that show what their free ports hold.
  enabled: true

dra:
  # Let nodes and pods use Dynamic Resource Allocation, of Kubernetes 1.34 and later. Alone, this moves none to it.
  enabled: false
  # device-plugin or dra, for the nodes and for the pods that have no annotation gatefold.dev/api.
  nodeApi: device-plugin
  podApi: device-plugin
  # containerd 1.7 reads CDI specs only with enable_cdi. Give its socket on the host, so that the agent can ask it,
  # or vouch for every node.
  runtimeSocket: ""
  assumeCdi: false
  # Where the runtime reads them, on the host.
  cdiDir: /var/run/cdi

# For the registries that Bitstreams come from. The controller passes these on to the nodes.
registries:
  # A ConfigMap in the release's namespace, whose ca.crt is trusted for every registry.
  caConfigMap: ""
  # Asked first, in this order. Each entry is like {from: docker.io, to: mirror.example/hub}.
  mirrors: []
  # Kubelet's credential provider plugins, which the controller runs.
  credentialProviders:
    # A ConfigMap whose config.yaml is a CredentialProviderConfig.
    configMap: ""
    # A volume's source that holds the plugins, such as {hostPath: {path: /etc/eks/image-credential-provider}}.
    programs: {}
    # Only these namespaces' Bitstreams get the plugins' logins. ["*"] stands for all.
    namespaces: []

rollouts:
  # Restart the workloads that ask for it when a Bitstream has a new file. The controller then may patch any
  # Deployment, StatefulSet or DaemonSet.
  restartWorkloads: false

applications:
  # Act on FpgaApplications. The controller then may write Deployments, Services and ConfigMaps, and evict pods,
  # in every namespace.
  enabled: false

certificates:
  # Who issues them: controller, certManager or user.
  source: controller
  controller:
    caLifetime: 5y
    certLifetime: 90d
    # How long a new CA is trusted before it signs, and an old one after.
    caOverlap: 1h
  certManager:
    # name, kind and group of an issuer that signs with one CA and fills in ca.crt, so not a selfSigned one.
    issuerRef: {}
  user:
    # Secrets with tls.crt and tls.key. Both may name the same one.
    controllerSecret: ""
    webhookSecret: ""
    # The CA certificates, in PEM.
    ca: ""

controller:
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  # Each of registry, tag and pullPolicy is that of `image`, if empty.
  image: {registry: "", repository: gatefold/controller, tag: "", digest: "", pullPolicy: ""}
  labels: {}
  annotations: {}
  podLabels: {}
  serviceAccount:
    annotations: {}
  # Merged over the chart's own.
  podSecurityContext: {}
  securityContext: {}
  # On OpenShift, the SecurityContextConstraints that its service account may use, such as nonroot-v2.
  scc: ""
  # These two replace the chart's own.
  updateStrategy: {}
  topologySpreadConstraints: []
  extraVolumes: []
  extraVolumeMounts: []

webhook:
  replicas: 2
  # For an API server that cannot reach pods, as on EKS with an overlay network. A node then runs one replica at most.
  hostNetwork: false
  # On the host's network, both must be free on the node. Kubelet has 10250.
  port: 9443
  metricsPort: 8080
  timeoutSeconds: 10
  resources:
    requests: {cpu: 50m, memory: 32Mi}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  # Each of registry, tag and pullPolicy is that of `image`, if empty.
  image: {registry: "", repository: gatefold/webhook, tag: "", digest: "", pullPolicy: ""}
  labels: {}
  annotations: {}
  podLabels: {}
  serviceAccount:
    annotations: {}
  # Merged over the chart's own.
  podSecurityContext: {}
  securityContext: {}
  # On OpenShift, the SecurityContextConstraints that its service account may use, such as hostnetwork-v2.
  scc: ""
  # These two replace the chart's own.
  updateStrategy: {}
  topologySpreadConstraints: []
  extraVolumes: []
  extraVolumeMounts: []

agent:
  # driver, reset or reload. If empty: driver in mode af, unless `privileged` is set, and otherwise reset.
  betweenTenants: ""
  # The agent is privileged outside mode af, and where it resets cards between tenants. Set this if annotations take
  # nodes out of mode af, or to repair cards in that mode.
  privileged: false
  # In mode region, offer each OFS (Agilex) card as one region and program it, in place of offering its functions.
  programOfs: false
  alveo:
    # Not on a node with AMD's device plugin: both would offer amd.com/<shell>.
    enabled: false
    # Also hand out /dev/xclmgmt<N>, through which a container can flash its card. Any holder can reset it.
    managementNode: false
    # Reset a card after its last holder, before the next one starts. This makes the agent privileged.
    resetBetweenTenants: false
    # CommonName or ExactName, and Card or Device, as in AMD's plugin.
    # With Device, a pod that resets its half also kills the workload on the other.
    u30Name: CommonName
    u30Unit: Card
    # Advertise cards under an older or a custom name of AMD's plugin, in place of their own. Each entry is like
    # {from: amd.com/xilinx_u55c_gen3x16_xdma_base_3-0, to: amd.com/u55c}.
    rename: []
  # The text of a cards file: --set-file agent.cards=FILE. It is a string because Helm would make 0x10ee decimal.
  cards: ""
  # Paths on the host. hostRoot holds sys and dev.
  hostRoot: /
  kubeletRootDir: /var/lib/kubelet
  # Kubelet keeps this one here whatever its --root-dir.
  devicePluginDir: /var/lib/kubelet/device-plugins
  stateDir: /var/lib/gatefold
  bitstreamDir: /srv/intel.com/fpga
  # On a node with SELinux, the label that lets a container read its xclbins: system_u:object_r:container_file_t:s0.
  xclbinLabel: ""
  # The most that bitstreams from registries may take of stateDir.
  cacheSize: 4Gi
  # A node tries no new bitstream of a namespace that has had this many quarantined there in 24 hours. 0 is no limit.
  failedLoadBudget: 0
  # How many nodes are upgraded at once.
  maxUnavailable: 1
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []
  # Each of registry, tag and pullPolicy is that of `image`, if empty.
  image: {registry: "", repository: gatefold/agent, tag: "", digest: "", pullPolicy: ""}
  labels: {}
  annotations: {}
  podLabels: {}
  serviceAccount:
    annotations: {}
  # Merged over the chart's own.
  podSecurityContext: {}
  securityContext: {}
  # On OpenShift, the SecurityContextConstraints that its service account may use, such as privileged.
  scc: ""
  # Replaces the chart's own, and maxUnavailable with it. It may not surge.
  updateStrategy: {}
  extraVolumes: []
  extraVolumeMounts: []

networkPolicy:
  enabled: false
  # The peers that may read metrics. Anyone, if empty.
  metricsFrom: []
  # The peers, as ipBlocks of the nodes, from which a webhook on the host's network calls the controller. Anyone, if empty.
  webhookFrom: []

# These two need the Prometheus operator's CRDs.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard. These labels are what Grafana's sidecar looks for.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
