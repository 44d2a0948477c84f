apiVersion: v1
kind: Namespace
metadata:
  name: gatefold-system
  labels:
    # The agent mounts folders of the host, which no stricter level allows.
    pod-security.kubernetes.io/enforce: privileged
