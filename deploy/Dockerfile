# The images that `cargo xtask dist` writes as archives, for those who would rather build them from its binaries:
#
#   docker build --platform linux/arm64 --file deploy/Dockerfile --target agent --tag gatefold/agent:0.2.0 dist

# Builders differ in the PATH that they give an image without one.
FROM scratch AS empty
ENV PATH=/usr/local/bin:/usr/bin:/bin

FROM empty AS controller
ARG TARGETARCH
COPY linux-${TARGETARCH:-amd64}/gatefold-controller /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-controller"]

FROM empty AS webhook
ARG TARGETARCH
COPY linux-${TARGETARCH:-amd64}/gatefold-webhook /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-webhook"]

FROM empty AS agent
ARG TARGETARCH
COPY linux-${TARGETARCH:-amd64}/gatefold-agent linux-${TARGETARCH:-amd64}/kubectl-fpga /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/gatefold-agent"]
