{{- if .Values.applications.enabled }}
{{- $part := list . "applications" -}}
# The controller writes an application's objects with its own rights, so the author's are checked here.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gatefold.clusterMetadata" $part | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gatefold.dev]
        apiVersions: ["*"]
        resources: [fpgaapplications]
        operations: [CREATE, UPDATE]
  matchConditions:
    # Whoever approves an application that was stored before this policy vouches for it as its author.
    - name: changes-the-spec-or-approves-it
      expression: >-
        oldObject == null || object.spec != oldObject.spec ||
        object.metadata.?annotations[?'gatefold.dev/approved'].orValue('') !=
        oldObject.metadata.?annotations[?'gatefold.dev/approved'].orValue('')
  variables:
    - name: kinds
      expression: >-
        object.spec.manifests.map(m, m.kind) + (oldObject == null ? [] : oldObject.spec.manifests.map(m, m.kind))
  validations:
    - expression: >-
        object.spec.manifests.all(m, dyn(m.metadata)[?'namespace'].orValue(request.namespace) == request.namespace)
      message: an application creates objects only in its own namespace
    {{- /* One expression can afford only two checks. A change can rewrite or prune whatever is or was listed. */}}
    {{- range $kind, $group := dict "ConfigMap" "" "Service" "" "Deployment" "apps" }}
    {{- range $verb := list "create" "patch" "delete" }}
    - expression: >-
        {{ if ne $verb "create" }}oldObject == null || {{ end }}!('{{ $kind }}' in variables.kinds) ||
        authorizer.group('{{ $group }}').resource('{{ lower $kind }}s').namespace(request.namespace).check('{{ $verb }}').allowed()
      reason: Forbidden
      messageExpression: >-
        request.userInfo.username + ' may not {{ $verb }} {{ lower $kind }}s in ' + request.namespace +
        ', and so may not have an application do it'
    {{- end }}
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gatefold.clusterMetadata" $part | nindent 2 }}
spec:
  policyName: gatefold-applications
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" $part | nindent 2 }}
rules:
  - apiGroups: [gatefold.dev]
    resources: [fpgaapplications]
    verbs: [get, list, watch]
  - apiGroups: [gatefold.dev]
    resources: [fpgaapplications/status]
    verbs: [patch]
  # Some clusters ask this of whoever sets blockOwnerDeletion.
  - apiGroups: [gatefold.dev]
    resources: [fpgaapplications/finalizers]
    verbs: [update]
  - apiGroups: [gatefold.dev]
    resources: [fpgapools]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [gatefold-applications]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gatefold.clusterMetadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gatefold-applications}
subjects:
  - {kind: ServiceAccount, namespace: {{ quote .Release.Namespace }}, name: gatefold-controller}
---
# With the policy, an application gives its author nothing that the built-in roles edit and admin lack.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gatefold.clusterMetadata" (list . "application-author") | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [gatefold.dev]
    resources: [fpgaapplications]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
