# Ray, Oarlock and train.py, for rayjob.yaml. Build it from the root of the checkout:
#
#   docker build --file examples/deploy/Dockerfile --tag oarlock-train:0.1.0 .
#
# For GPUs, add --build-arg EXTRAS=jobs,cuda12 and a BASE that has Python and CUDA's libraries.
ARG BASE=python:3.11-slim
FROM ${BASE}
ARG EXTRAS=jobs

# KubeRay asks a pod for its health with wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY oarlock oarlock/
# The package links to these four.
COPY devices devices/
COPY graph graph/
COPY handles handles/
COPY examples/byte_transformer.py examples/
RUN pip install --no-cache-dir ".[${EXTRAS}]" && useradd --create-home --uid 1000 ray

WORKDIR /app
COPY examples/deploy/train.py ./
USER 1000
# Else devices yield to every other process.
ENV RAY_worker_niceness=0
CMD ["oarlock", "run", "/app/train.py", "/home/ray/checkpoints"]
