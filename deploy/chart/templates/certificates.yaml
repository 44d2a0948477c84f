{{- $certificates := .Values.certificates }}
{{- if eq $certificates.source "user" }}
{{- if or (not (contains "BEGIN CERTIFICATE" $certificates.user.ca)) (contains "PRIVATE KEY" $certificates.user.ca) }}
{{- fail "certificates.user.ca must hold the CA certificates in PEM, and no key" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gatefold.metadata" (list . "trust") | nindent 2 }}
data:
  ca.crt: {{ quote $certificates.user.ca }}
{{- else if eq $certificates.source "certManager" }}
{{- $_ := required "certificates.certManager.issuerRef.name must name an issuer" $certificates.certManager.issuerRef.name }}
{{- range list "controller" "webhook" "trust" }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gatefold.metadata" (list $ .) | nindent 2 }}
spec:
  issuerRef:
    {{- toYaml $certificates.certManager.issuerRef | nindent 4 }}
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  {{- if eq . "trust" }}
  # Only its ca.crt is used. A node can read any Secret that its pods mount, so this one's key serves nothing.
  secretName: gatefold-trust
  dnsNames: [gatefold-trust.{{ $.Release.Namespace }}.svc]
  {{- else }}
  secretName: {{ include "gatefold.tlsSecret" (list $ .) }}
  dnsNames: [gatefold-{{ . }}.{{ $.Release.Namespace }}.svc]
  {{- end }}
{{- end }}
{{- end }}
