{{- range list "controller" "webhook" "agent" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gatefold.metadata" (list $ .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gatefold.clusterMetadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gatefold-{{ . }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ quote $.Release.Namespace }}, name: gatefold-{{ . }}}
{{- end }}
