{{/*
A cluster has one Gatefold, so names carry no release prefix. The controller relies on those of the Services, the
webhook configurations, the Lease, gatefold-ca and gatefold-webhook-tls.

A "part" is controller, webhook or agent. Helpers that concern one take (list $ PART).
*/}}

{{- define "gatefold.labels" -}}
app.kubernetes.io/name: gatefold
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the part alone. */}}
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

{{- define "gatefold.podMetadata" -}}
labels:
  {{- include "gatefold.selector" (last .) | nindent 2 }}
{{- with (get (first .).Values (last .)).podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The fields that every pod's spec has. */}}
{{- define "gatefold.pod" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: gatefold-{{ last . }}
# A Service's variables, such as GATEFOLD_WEBHOOK_PORT, share their prefix with the settings.
enableServiceLinks: false
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/os" "linux") $values.nodeSelector) | nindent 2 }}
{{- range $field := list "priorityClassName" "tolerations" "affinity" }}
{{- with get $values $field }}
{{ toYaml (dict $field .) }}
{{- end }}
{{- end }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The fields that every container has. It ends in `args`, for the caller to continue. */}}
{{- define "gatefold.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image }}
{{- $name := printf "%s/gatefold/%s" (trimSuffix "/" $image.registry) (last .) | trimPrefix "/" -}}
name: {{ last . }}
image: {{ printf "%s:%s" $name ($image.tag | default $root.Chart.AppVersion) | quote }}
{{- /* A runtime would look a bare name up on a public registry, where anyone may have taken it. */}}
imagePullPolicy: {{ $image.pullPolicy | default (empty $image.registry | ternary "Never" "IfNotPresent") }}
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
replicas: {{ (get (first .).Values (last .)).replicas }}
strategy:
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
selector:
  matchLabels:
    {{- include "gatefold.selector" (last .) | nindent 4 }}
template:
  metadata:
    {{- include "gatefold.podMetadata" . | nindent 4 }}
  spec:
    {{- include "gatefold.pod" . | nindent 4 }}
    securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532}
    topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "gatefold.selector" (last .) | nindent 12 }}
{{- end }}

{{/* How the API server reaches a path of the webhook. Takes (list $ path). */}}
{{- define "gatefold.clientConfig" -}}
{{- $root := first . -}}
service: {namespace: {{ quote $root.Release.Namespace }}, name: gatefold-webhook, port: 9443, path: {{ last . }}}
{{- if eq $root.Values.certificates.source "user" }}
caBundle: {{ b64enc $root.Values.certificates.user.ca | quote }}
{{- end }}
{{- end }}
