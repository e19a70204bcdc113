# From the checkout's root:
#   docker build -f deploy/container/Dockerfile -t gisagent:0.1.0 .
#   docker build -f deploy/container/Dockerfile -t gisagent:0.1.0-torch --target torch .
#   docker build -f deploy/container/Dockerfile -t gisagent:0.1.0-dcgm --target dcgm .
# No image holds a driver: NVIDIA's container toolkit mounts the node's own.
ARG PYTHON_IMAGE=python:3.13-slim-trixie
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-base-ubuntu24.04

FROM ${PYTHON_IMAGE} AS wheel
COPY pyproject.toml README.md LICENSE /checkout/
COPY gisagent /checkout/gisagent
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /checkout

FROM ${PYTHON_IMAGE} AS base
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[kubernetes]"
RUN useradd --uid 65532 --user-group --create-home --home-dir /var/lib/gisagent gisagent
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    GISAGENT_LISTEN=:9490 \
    GISAGENT_STATE_DIR=/var/lib/gisagent \
    GISAGENT_SOCKET=/var/lib/gisagent/control.sock
USER 65532:65532
EXPOSE 9490
ENTRYPOINT ["gisagent"]
CMD ["serve"]

# Adds matrix products to run-stress and bench. Choose a torch whose CUDA suits your driver and cards.
FROM base AS torch
ARG TORCH=torch
USER 0
RUN pip install --no-cache-dir "${TORCH}" numpy
USER 65532:65532

# NVIDIA's image brings NVIDIA's package source. The core package has the library and the bindings;
# the proprietary one has the profiling module.
FROM ${CUDA_IMAGE} AS dcgm
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        datacenter-gpu-manager-4-core datacenter-gpu-manager-4-proprietary python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m venv /opt/gisagent \
    && /opt/gisagent/bin/pip install --no-cache-dir "$(echo /wheel/*.whl)[kubernetes]" \
    && ln -s /opt/gisagent/bin/gisagent /usr/local/bin/
RUN useradd --uid 65532 --user-group --create-home --home-dir /var/lib/gisagent gisagent
# That image refuses drivers older than its CUDA, which we do not use.
ENV NVIDIA_DISABLE_REQUIRE=true \
    GISAGENT_LISTEN=:9490 \
    GISAGENT_STATE_DIR=/var/lib/gisagent \
    GISAGENT_SOCKET=/var/lib/gisagent/control.sock
USER 65532:65532
EXPOSE 9490
ENTRYPOINT ["gisagent"]
CMD ["serve"]

# Last, so that it is what a plain build gives.
FROM base AS core
