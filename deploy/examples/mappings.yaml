# Intel's two loopback test functions, for an Arria 10 PAC with the DCP 1.2 image.
# `kubectl fpga bitstream info FILE` prints the IDs of your own functions.

# Pods that ask for gatefold.dev/nlb0-preprogrammed get a port that already holds nlb0.
apiVersion: fpga.intel.com/v2
kind: AcceleratorFunction
metadata:
  name: nlb0-preprogrammed
spec:
  interfaceId: 69528db6eb31577a8c3668f9faa081f6
  afuId: d8424dc4a4a3c413f89e433683f9040b
  mode: af
---
# These two get any such port, and the function is loaded before the container starts.
apiVersion: fpga.intel.com/v2
kind: AcceleratorFunction
metadata:
  name: nlb0
spec:
  interfaceId: 69528db6eb31577a8c3668f9faa081f6
  afuId: d8424dc4a4a3c413f89e433683f9040b
  mode: region
---
apiVersion: fpga.intel.com/v2
kind: AcceleratorFunction
metadata:
  name: nlb3
spec:
  interfaceId: 69528db6eb31577a8c3668f9faa081f6
  afuId: f7df405cbd7acf7222f144b0b93acd18
  mode: region
---
# This one gets a whole card, which the workload programs itself.
apiVersion: fpga.intel.com/v2
kind: FpgaRegion
metadata:
  name: arria10
spec:
  interfaceId: 69528db6eb31577a8c3668f9faa081f6
