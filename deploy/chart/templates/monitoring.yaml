{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gatefold
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gatefold.labels" . | fromYaml | merge (dict) (.Values.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gatefold}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gatefold
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gatefold.labels" . | fromYaml | merge (dict) (.Values.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
{{- $labels := .Values.grafanaDashboard.labels | default (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gatefold-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gatefold.labels" . | fromYaml | merge (dict) $labels | toYaml | nindent 4 }}
data:
  gatefold.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
