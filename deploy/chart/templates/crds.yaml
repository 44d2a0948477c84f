{{- /* Templates, because Helm never upgrades what is in a chart's crds folder. `definitions` links to deploy/crds. */}}
{{- if .Values.crds.install }}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- /* Deleting a CRD would delete every object of its kind. */}}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
---
{{ merge $crd $keep | toYaml }}
{{- else }}
{{- fail "the chart's `definitions` link does not lead to deploy/crds; use a whole checkout or the packaged chart" }}
{{- end }}
{{- end }}
