# The images that `cargo xtask dist` writes as archives, for those who would rather build them from its binaries:
#
#   docker build --file deploy/Dockerfile --target agent --tag gatefold/agent:0.1.0 dist

# Builders differ in the PATH that they give an image without one.
FROM scratch AS empty
ENV PATH=/usr/local/bin:/usr/bin:/bin

FROM empty AS controller
COPY gatefold-controller /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-controller"]

FROM empty AS webhook
COPY gatefold-webhook /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-webhook"]

FROM empty AS agent
COPY gatefold-agent kubectl-fpga /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-agent"]
