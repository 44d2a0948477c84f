{{- with .Values.agent.cards -}}
apiVersion: v1
kind: ConfigMap
metadata:
  # The agent reads the file once, so a change must replace its pods.
  name: gatefold-cards-{{ sha256sum . | trunc 10 }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "gatefold.selector" "agent" | nindent 4 }}
immutable: true
data:
  cards.yaml: {{ toJson . }}
{{- end }}
