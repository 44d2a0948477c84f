{{/*
A cluster has one Gatefold, so names carry no release prefix. The controller relies on those of the Services, the
webhook configurations, the Lease, gatefold-ca and gatefold-webhook-tls.

A "part" is controller, webhook or agent. Helpers that concern one take (list $ PART).

`helm upgrade --reuse-values` takes the earlier chart's values.yaml, so every value that 0.1.0 lacks may be absent.
*/}}

{{- define "gatefold.labels" -}}
{{- $standard := dict
  "app.kubernetes.io/name" "gatefold"
  "app.kubernetes.io/instance" .Release.Name
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/part-of" "gatefold"
  "app.kubernetes.io/managed-by" .Release.Service
  "helm.sh/chart" (print .Chart.Name "-" .Chart.Version | replace "+" "_" | trunc 63 | trimAll "-_.") }}
{{- mergeOverwrite $standard (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Takes the part alone. A workload's selector cannot be changed, so these stay as they were released. */}}
{{- define "gatefold.selector" -}}
app.kubernetes.io/name: gatefold
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "gatefold.clusterMetadata" -}}
{{- $root := first . -}}
name: gatefold-{{ last . }}
labels:
  {{- include "gatefold.labels" $root | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gatefold.metadata" -}}
{{ include "gatefold.clusterMetadata" . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "gatefold.workloadMetadata" -}}
{{- $values := get (first .).Values (last .) }}
{{- $metadata := include "gatefold.metadata" . | fromYaml }}
{{- range $field := list "labels" "annotations" }}
{{- with get $values $field }}{{ $_ := mergeOverwrite $metadata (dict $field .) }}{{ end }}
{{- end }}
{{- toYaml $metadata }}
{{- end }}

{{- define "gatefold.podMetadata" -}}
{{- $values := get (first .).Values (last .) }}
{{- /* Flux can give the chart a new version for each commit, which must not replace the pods. */}}
{{- $labels := omit (include "gatefold.clusterMetadata" . | fromYaml).labels "helm.sh/chart" -}}
labels:
  {{- mergeOverwrite $labels ($values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The part's own affinity, in which each way to choose a node also requires an architecture that has an image. */}}
{{- define "gatefold.affinity" -}}
{{- $all := (first .).Values }}
{{- $values := get $all (last .) }}
{{- $affinity := deepCopy ($values.affinity | default dict) }}
{{- $architectures := hasKey $all "architectures" | ternary $all.architectures (list "amd64" "arm64") }}
{{- if and $architectures (not (hasKey ($values.nodeSelector | default dict) "kubernetes.io/arch")) }}
{{- $hasImage := dict "key" "kubernetes.io/arch" "operator" "In" "values" $architectures }}
{{- $own := (($affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms }}
{{- $terms := $own | default (list dict) }}
{{- range $terms }}
{{- /* An empty term of the user's matches no node, and must not come to match all. */}}
{{- if or (not $own) .matchExpressions .matchFields }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $hasImage) }}
{{- end }}
{{- end }}
{{- $nodes := $affinity.nodeAffinity | default dict }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- $_ := set $affinity "nodeAffinity" $nodes }}
{{- end }}
{{- with $affinity }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* Takes (list OWN GIVEN): the chart's security context as YAML, and the user's. A null removes a field. */}}
{{- define "gatefold.securityContext" -}}
{{- $given := last . | default dict }}
{{- $context := mergeOverwrite (first . | fromYaml) (deepCopy $given) }}
{{- range $field, $value := $given }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $context $field }}{{ end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* The fields that every pod's spec has. */}}
{{- define "gatefold.pod" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: gatefold-{{ last . }}
# A Service's variables, such as GATEFOLD_WEBHOOK_PORT, share their prefix with the settings.
enableServiceLinks: false
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") ($values.nodeSelector | default dict)) | nindent 2 }}
{{- range $field := list "priorityClassName" "tolerations" }}
{{- with get $values $field }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- with include "gatefold.affinity" . }}
affinity:
  {{- nindent 2 . }}
{{- end }}
{{- $secrets := $root.Values.image.pullSecrets | default list }}
{{- /* Parent charts write these as names, or as a pod does. */}}
{{- range ($root.Values.global).imagePullSecrets }}
{{- if kindIs "map" . }}{{ $secrets = append $secrets .name }}{{ else }}{{ $secrets = append $secrets . }}{{ end }}
{{- end }}
{{- with $secrets }}
imagePullSecrets:
  {{- range uniq . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A container's image and imagePullPolicy. The part's own values win over `image`, and those over `global`. */}}
{{- define "gatefold.image" -}}
{{- $root := first . }}
{{- $shared := $root.Values.image }}
{{- $own := (get $root.Values (last .)).image | default dict }}
{{- $registry := coalesce $own.registry $shared.registry ($root.Values.global).imageRegistry | default "" }}
{{- $repository := $own.repository | default (print "gatefold/" (last .)) }}
{{- $name := print (trimSuffix "/" $registry) "/" $repository | trimPrefix "/" }}
{{- $image := print $name ":" (coalesce $own.tag $shared.tag $root.Chart.AppVersion) }}
{{- with $own.digest }}{{ $image = print $image "@" . }}{{ end }}
{{- /* A runtime would look a bare name up on a public registry, where anyone may have taken it. */}}
{{- $isBare := and (empty $registry) (not (regexMatch "^(localhost|[^/]*[.:][^/]*)/" $name)) -}}
image: {{ quote $image }}
imagePullPolicy: {{ coalesce $own.pullPolicy $shared.pullPolicy (ternary "Never" "IfNotPresent" $isBare) }}
{{- end }}

{{/* The fields that every container has. It ends in `args`, for the caller to continue. */}}
{{- define "gatefold.container" -}}
{{- $root := first . -}}
name: {{ last . }}
{{ include "gatefold.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- toYaml (get $root.Values (last .)).resources | nindent 2 }}
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
args:
  - --log-format={{ $root.Values.log.format }}
  - --verbosity={{ $root.Values.log.verbosity }}
  {{- range (get $root.Values (last .)).extraArgs }}
  - {{ quote . }}
  {{- end }}
{{- end }}

{{- define "gatefold.betweenTenants" -}}
{{- $staysInAf := and (eq .Values.mode "af") (not .Values.agent.privileged) }}
{{- .Values.agent.betweenTenants | default (ternary "driver" "reset" $staysInAf) }}
{{- end }}

{{/* "true" or "false". */}}
{{- define "gatefold.isAgentPrivileged" -}}
{{- $agent := .Values.agent }}
{{- $resetsAlveo := and $agent.alveo.enabled $agent.alveo.resetBetweenTenants }}
{{- $resetsPorts := ne (include "gatefold.betweenTenants" .) "driver" }}
{{- or $agent.privileged (ne .Values.mode "af") $resetsPorts $resetsAlveo | empty | not }}
{{- end }}

{{- define "gatefold.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* How the webhook and the agent reach the controller: flags, and the volume that they name. */}}
{{- define "gatefold.clientArgs" -}}
- --controller=https://gatefold-controller.{{ .Release.Namespace }}.svc:8443
- --controller-ca=/etc/gatefold/client/ca.crt
- --token-file=/etc/gatefold/client/token
{{- end }}

{{- define "gatefold.clientVolume" -}}
{{- $source := (first .).Values.certificates.source -}}
name: client
projected:
  sources:
    # The API server does not accept a token with this audience.
    - serviceAccountToken: {audience: gatefold, expirationSeconds: 3600, path: token}
    - {{ eq $source "certManager" | ternary "secret" "configMap" }}:
        name: {{ eq $source "controller" | ternary "gatefold-ca" "gatefold-trust" }}
        items: [{key: ca.crt, path: ca.crt}]
        {{- /* An agent offers its cards before there is any controller. */}}
        optional: {{ eq (last .) "agent" }}
{{- end }}

{{/* The name of the Secret with a part's serving certificate. */}}
{{- define "gatefold.tlsSecret" -}}
{{- $certificates := (first .).Values.certificates }}
{{- if eq $certificates.source "user" }}
{{- $key := printf "%sSecret" (last .) }}
{{- get $certificates.user $key | required (printf "certificates.user.%s must name a Secret" $key) | quote }}
{{- else -}}
gatefold-{{ last . }}-tls
{{- end }}
{{- end }}

{{/* A Deployment's spec, as far as the controller and the webhook share it. It ends in the pod's spec. */}}
{{- define "gatefold.deployment" -}}
{{- $values := get (first .).Values (last .) }}
{{- $user := (first .).Values.omitUserIds | default false | ternary "" ", runAsUser: 65532, runAsGroup: 65532" -}}
replicas: {{ $values.replicas }}
strategy:
  {{- if $values.updateStrategy }}
  {{- toYaml $values.updateStrategy | nindent 2 }}
  {{- else }}
  {{- /* On the host's network, a new replica needs a node whose ports are free, and there may be no spare one. */}}
  rollingUpdate: {maxUnavailable: {{ if $values.hostNetwork }}1{{ else }}0{{ end }}, maxSurge: 1}
  {{- end }}
selector:
  matchLabels:
    {{- include "gatefold.selector" (last .) | nindent 4 }}
template:
  metadata:
    {{- include "gatefold.podMetadata" . | nindent 4 }}
  spec:
    {{- include "gatefold.pod" . | nindent 4 }}
    securityContext:
      {{- include "gatefold.securityContext" (list (print "{runAsNonRoot: true" $user "}") $values.podSecurityContext) | nindent 6 }}
    topologySpreadConstraints:
      {{- if $values.topologySpreadConstraints }}
      {{- toYaml $values.topologySpreadConstraints | nindent 6 }}
      {{- else }}
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "gatefold.selector" (last .) | nindent 12 }}
      {{- end }}
{{- end }}

{{/* How the API server reaches a path of the webhook. Takes (list $ path). */}}
{{- define "gatefold.clientConfig" -}}
{{- $root := first . -}}
service: {namespace: {{ quote $root.Release.Namespace }}, name: gatefold-webhook, port: 9443, path: {{ last . }}}
{{- if eq $root.Values.certificates.source "user" }}
caBundle: {{ b64enc $root.Values.certificates.user.ca | quote }}
{{- end }}
{{- end }}
