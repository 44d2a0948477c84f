{{- /* The API server has no `mappings` or `nodes` in gatefold.dev. They stand for the controller's gRPC services. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" (list . "webhook") | nindent 2 }}
rules:
  - apiGroups: [gatefold.dev]
    resources: [mappings]
    verbs: [get, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" (list . "agent") | nindent 2 }}
rules:
  - apiGroups: [gatefold.dev]
    resources: [nodes]
    verbs: [report]
---
# For people. It is bound to nobody, and joins no built-in role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" (list . "viewer") | nindent 2 }}
rules:
  - apiGroups: [fpga.intel.com]
    resources: [acceleratorfunctions, fpgaregions]
    verbs: [get, list, watch]
  - apiGroups: [gatefold.dev]
    resources: [bitstreams, fpgaaliases, fpgaapplications, fpgacatalogbindings, fpgacatalogs, fpganodes, fpgapools]
    verbs: [get, list, watch]
  - apiGroups: [gatefold.dev]
    resources: [mappings, nodes]
    verbs: [list]
---
# A namespace binds the controller to this with a RoleBinding, so that it can read a Bitstream's Secrets there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" (list . "pull-secret-reader") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
