apiVersion: v2
name: gatefold
description: Lets a pod ask for an FPGA function by name
type: application
version: 0.2.0
appVersion: 0.2.0
# From this release on, a pod's token names its node, which is how an agent is identified.
kubeVersion: ">=1.30.0-0"
keywords: [fpga, device-plugin]
