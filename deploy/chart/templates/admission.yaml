{{- $domains := concat (list "fpga.intel.com" "gatefold.dev" "cards.gatefold.dev") .Values.guardedDomains | uniq }}
{{- $hooks := list
  (dict "kind" "Mutating" "name" "translate" "path" "/pods")
  (dict "kind" "Validating" "name" "validate" "path" "/validate-pods") }}
{{- range $hooks }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ .kind }}WebhookConfiguration
metadata:
  name: gatefold
  labels:
    {{- include "gatefold.labels" $ | nindent 4 }}
  {{- if eq $.Values.certificates.source "certManager" }}
  annotations:
    cert-manager.io/inject-ca-from: {{ $.Release.Namespace }}/gatefold-webhook
  {{- end }}
webhooks:
  - name: {{ .name }}.gatefold.dev
    admissionReviewVersions: [v1]
    clientConfig:
      service: {namespace: {{ quote $.Release.Namespace }}, name: gatefold-webhook, port: 9443, path: {{ .path }}}
      {{- if eq $.Values.certificates.source "user" }}
      caBundle: {{ b64enc $.Values.certificates.user.ca | quote }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    # Only these pods depend on the webhook, so no namespace needs to be exempt, not even Gatefold's own.
    matchConditions:
      - name: asks-for-an-fpga
        expression: |-
          (object.spec.containers + (has(object.spec.initContainers) ? object.spec.initContainers : [])).exists(c,
            has(c.resources) && [
              has(c.resources.limits) ? c.resources.limits : {},
              has(c.resources.requests) ? c.resources.requests : {}
            ].exists(list, list.exists(name,
              {{ toJson $domains }}.exists(domain, name.startsWith(domain + "/")))))
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    {{- if eq .kind "Mutating" }}
    reinvocationPolicy: IfNeeded
    {{- end }}
{{- end }}
