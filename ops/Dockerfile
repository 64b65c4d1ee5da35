# Build from the repository's root: docker build -f ops/Dockerfile --target cpu .
ARG BASE=python:3.14-slim
FROM $BASE AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/ops/constraints.txt \
    INFERQ_HOME=/data HF_HOME=/data/hub ORT_DISABLE_TELEMETRY=1
RUN useradd --uid 10001 --create-home inferq && install -d -o inferq /data
COPY pyproject.toml README.md /source/
COPY producer /source/producer
COPY models /source/models
COPY worker /source/worker
COPY ops /source/ops
# The libraries that your Python models import, as arguments to pip.
ARG PACKAGES=""
RUN pip install /source $PACKAGES
WORKDIR /data
ENTRYPOINT ["inferq"]

# CUDA and cuDNN come as wheels; the container runtime brings the host's driver.
FROM base AS gpu
RUN pip install "/source[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER inferq
CMD ["worker", "--gpus", "all"]

FROM base AS cpu
RUN pip install "/source[openvino]"
USER inferq
CMD ["worker", "--cpu"]
