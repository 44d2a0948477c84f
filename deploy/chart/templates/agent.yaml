{{- $part := list . "agent" }}
{{- $agent := .Values.agent }}
{{- $dra := .Values.dra | default dict }}
{{- $cdiDir := $dra.cdiDir | default "/var/run/cdi" }}
{{- $betweenTenants := include "gatefold.betweenTenants" . }}
{{- $resetsAlveo := and $agent.alveo.enabled $agent.alveo.resetBetweenTenants }}
{{- $privileged := include "gatefold.isAgentPrivileged" . | eq "true" }}
{{- $given := $agent.securityContext | default dict }}
{{- if and (hasKey $given "privileged") (ne (toString $given.privileged) (toString $privileged)) }}
{{- fail "agent.securityContext.privileged follows from other values; see mode and agent.privileged" }}
{{- end }}
{{- if and (or $given.runAsNonRoot ($agent.podSecurityContext).runAsNonRoot) (not (hasKey $given "runAsUser")) (ne (toString $given.runAsNonRoot) "false") }}
{{- fail "the agent runs as root, which owns kubelet's sockets, so kubelet would not start it with runAsNonRoot" }}
{{- end }}
{{- if not (has (toString ((($agent.updateStrategy).rollingUpdate).maxSurge | default 0)) (list "0" "0%")) }}
{{- fail "agent.updateStrategy may not surge: with two agents on a node, the older one's exit withdraws the devices" }}
{{- end }}
{{- /* Nothing less than `privileged` lets a container open devices that appear after it has started. */}}
{{- $context := ternary "privileged: true\nreadOnlyRootFilesystem: true" (include "gatefold.confined" .) $privileged }}
{{- /* Kubelet's sockets belong to root. */}}
{{- $context = print $context "\nrunAsUser: 0" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gatefold.workloadMetadata" $part | nindent 2 }}
spec:
  updateStrategy:
    {{- if $agent.updateStrategy }}
    {{- toYaml $agent.updateStrategy | nindent 4 }}
    {{- else }}
    # With two agents on a node, the older one's exit would take the newer one's devices from kubelet.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $agent.maxUnavailable }}}
    {{- end }}
  selector:
    matchLabels:
      {{- include "gatefold.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "gatefold.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "gatefold.pod" $part | nindent 6 }}
      automountServiceAccountToken: false
      {{- with $agent.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # The agent withdraws its devices for 2 s, waits up to 20 s for loads, and exits within 25 s.
      terminationGracePeriodSeconds: 30
      containers:
        - {{ include "gatefold.container" $part | indent 10 | trim }}
            {{- include "gatefold.clientArgs" . | nindent 12 }}
            - --between-tenants={{ $betweenTenants }}
            {{- if eq (toString (.Values.placement).enabled) "false" }}
            - --placement=false
            {{- end }}
            {{- if $dra.enabled }}
            - --dra
            - {{ print "--cdi-dir=" $cdiDir | quote }}
            {{- with $dra.runtimeSocket }}
            - {{ print "--runtime-socket=/run/runtime/" (base .) | quote }}
            {{- end }}
            {{- end }}
            {{- with (.Values.faults).autoRecoverTries }}
            - --auto-recover-tries={{ int . }}
            {{- end }}
            {{- with $agent.xclbinLabel }}
            - {{ print "--xclbin-label=" . | quote }}
            {{- end }}
            {{- with $agent.failedLoadBudget }}
            - --failed-load-budget={{ int . }}
            {{- end }}
          # Variables, so that kubectl-fpga in this container sees them too.
          env:
            - {name: GATEFOLD_MODE, value: {{ .Values.mode }}}
            - {name: GATEFOLD_HOST_ROOT, value: /host}
            - {name: GATEFOLD_HOST_STATE_DIR, value: {{ quote $agent.stateDir }}}
            - {name: GATEFOLD_CACHE_SIZE, value: {{ quote $agent.cacheSize }}}
            - {name: GATEFOLD_ALVEO, value: {{ quote $agent.alveo.enabled }}}
            {{- if $agent.alveo.enabled }}
            - {name: GATEFOLD_ALVEO_MANAGEMENT_NODE, value: {{ quote $agent.alveo.managementNode }}}
            - {name: GATEFOLD_ALVEO_U30_NAME, value: {{ $agent.alveo.u30Name }}}
            - {name: GATEFOLD_ALVEO_U30_UNIT, value: {{ $agent.alveo.u30Unit }}}
            {{- if $resetsAlveo }}
            - {name: GATEFOLD_ALVEO_RESET_BETWEEN_TENANTS, value: "true"}
            {{- end }}
            {{- $renames := list }}
            {{- range $agent.alveo.rename }}{{ $renames = append $renames (print .from "=" .to) }}{{ end }}
            {{- with $renames }}
            - {name: GATEFOLD_ALVEO_RENAME, value: {{ join "," . | quote }}}
            {{- end }}
            {{- end }}
            {{- if not $privileged }}
            - {name: GATEFOLD_UNPRIVILEGED, value: "true"}
            {{- end }}
            {{- if $agent.programOfs }}
            - {name: GATEFOLD_PROGRAM_OFS, value: "true"}
            {{- end }}
            {{- if $agent.cards }}
            - {name: GATEFOLD_CARDS, value: /etc/gatefold/cards/cards.yaml}
            {{- end }}
            - name: GATEFOLD_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with $agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          securityContext:
            {{- include "gatefold.securityContext" (list $context $given) | nindent 12 }}
          volumeMounts:
            - {name: client, mountPath: /etc/gatefold/client, readOnly: true}
            {{- if $agent.cards }}
            - {name: cards, mountPath: /etc/gatefold/cards, readOnly: true}
            {{- end }}
            - {name: sys, mountPath: /host/sys, readOnly: {{ not $privileged }}}
            - {name: dev, mountPath: /host/dev, readOnly: {{ not $privileged }}}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/gatefold}
            {{- if $dra.enabled }}
            - {name: plugin-registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: {{ quote $cdiDir }}}
            {{- if $dra.runtimeSocket }}
            - {name: runtime, mountPath: /run/runtime, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if $privileged }}
            - {name: bitstreams, mountPath: /srv/intel.com/fpga}
            {{- end }}
            {{- with $agent.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {{ include "gatefold.clientVolume" $part | indent 10 | trim }}
        {{- with $agent.cards }}
        - name: cards
          configMap: {name: {{ (include "gatefold.cards" . | fromJson).name }}}
        {{- end }}
        - name: sys
          hostPath: {path: {{ printf "%s/sys" $agent.hostRoot | clean | quote }}, type: Directory}
        # A container's own /dev is a copy, which would miss cards that come and go.
        - name: dev
          hostPath: {path: {{ printf "%s/dev" $agent.hostRoot | clean | quote }}, type: Directory}
        - name: device-plugins
          hostPath: {path: {{ quote $agent.devicePluginDir }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRootDir | clean | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        {{- if $dra.enabled }}
        - name: plugin-registry
          hostPath: {path: {{ printf "%s/plugins_registry" $agent.kubeletRootDir | clean | quote }}, type: Directory}
        - name: cdi
          hostPath: {path: {{ quote $cdiDir }}, type: DirectoryOrCreate}
        {{- with $dra.runtimeSocket }}
        # The directory, since the runtime makes its socket anew when it restarts.
        - name: runtime
          hostPath: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- end }}
        {{- if $privileged }}
        - name: bitstreams
          hostPath: {path: {{ quote $agent.bitstreamDir }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with $agent.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
