# The images that `cargo xtask dist` writes as archives, for those who would rather build them from its binaries:
#
#   docker build --file deploy/Dockerfile --target agent --tag gatefold/agent:0.1.0 dist

FROM scratch AS controller
COPY gatefold-controller /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-controller"]

FROM scratch AS webhook
COPY gatefold-webhook /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-webhook"]

FROM scratch AS agent
COPY gatefold-agent kubectl-fpga /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-agent"]
