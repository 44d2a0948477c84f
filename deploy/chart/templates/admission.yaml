{{- $domains := concat (list "fpga.intel.com" "gatefold.dev" "cards.gatefold.dev") (.Values.guardedDomains | default list) | uniq }}
{{- $prefixes := ternary (list "intel.com/fpga-") list .Values.legacyApi.enabled }}
{{- range $domains }}{{ $prefixes = append $prefixes (print . "/") }}{{ end }}
{{- $prefixes = concat $prefixes (.Values.guardedPrefixes | default list) }}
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
      # A static pod runs whatever becomes of its mirror, and only the mirror tells the scheduler what it holds.
      - name: is-not-a-mirror-pod
        expression: >-
          !(has(object.metadata.annotations) && 'kubernetes.io/config.mirror' in object.metadata.annotations &&
          has(request.userInfo.groups) && 'system:nodes' in request.userInfo.groups)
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
    {{- else if ($.Values.dra).enabled }}
  {{- range $resource, $spec := dict "resourceclaims" "object.spec" "resourceclaimtemplates" "object.spec.?spec" }}
  - name: {{ $resource }}.gatefold.dev
    admissionReviewVersions: [v1]
    clientConfig:
      {{- include "gatefold.clientConfig" (list $ "/validate-claims") | nindent 6 }}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [{{ $resource }}], operations: [CREATE]}
    matchConditions:
      - name: names-an-fpga-class
        expression: |-
          {{ $spec }}.?devices.?requests.orValue([]).exists(request,
            (has(request.exactly) ? [request.exactly] : request.?firstAvailable.orValue([])).exists(way,
              way.?deviceClassName.orValue('').endsWith('.fpga.gatefold.dev')))
      # These two copy what has been checked: a template, and a pod's demand. They must also be let through for a pod
      # whose Bitstream has moved on since it was admitted. The node checks every claim again.
      - name: is-not-a-copy
        expression: >-
          !(request.userInfo.username in [
          'system:serviceaccount:kube-system:resource-claim-controller', 'system:kube-controller-manager',
          'system:serviceaccount:{{ $.Release.Namespace }}:gatefold-controller'])
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
  {{- end }}
    {{- end }}
{{- end }}
