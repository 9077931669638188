# vLLM with the plugin turned on, and its kernels already built. The build needs no GPU.
#   docker build -f deploy/vllm.Dockerfile -t vllm-gemm-dispatch .
# For an image that can also tune, add: --build-arg PACKAGE=.
ARG BASE=vllm/vllm-openai:v0.26.0
FROM ${BASE}

ARG PACKAGE=deploy/runtime
RUN --mount=target=/source,rw python3 -m pip install --no-cache-dir "/source/${PACKAGE}"

# The GPU, and the names of the tables to build kernels for. With no names, all are built.
ARG DEVICE=h100
ARG TABLES=""
ENV DISPATCH_ENABLE=1 DISPATCH_CACHE_DIR=/opt/gemm-dispatch
RUN --mount=target=/source python3 /source/deploy/warm_cache.py "${DEVICE}" ${TABLES}
