{{- $domains := concat (list "fpga.intel.com" "gatefold.dev" "cards.gatefold.dev") .Values.guardedDomains | uniq }}
{{- $prefixes := ternary (list "intel.com/fpga-") list .Values.legacyApi.enabled }}
{{- range $domains }}{{ $prefixes = append $prefixes (print . "/") }}{{ end }}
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
      {{- include "gatefold.clientConfig" (list $ .path) | nindent 6 }}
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
              {{ toJson $prefixes }}.exists(prefix, name.startsWith(prefix)))))
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    {{- if eq .kind "Mutating" }}
    reinvocationPolicy: IfNeeded
  - name: cordons.gatefold.dev
    admissionReviewVersions: [v1]
    clientConfig:
      {{- include "gatefold.clientConfig" (list $ "/cordons") | nindent 6 }}
    rules:
      - {apiGroups: [gatefold.dev], apiVersions: [v1alpha1], resources: [fpganodes], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: has-a-cordon-to-stamp
        expression: >-
          size(object.?spec.?cordons.orValue([])) > 0 &&
          (oldObject == null || object.spec.cordons != oldObject.spec.?cordons.orValue([]))
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    {{- end }}
{{- end }}
