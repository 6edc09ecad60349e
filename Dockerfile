# `tensorsmith serve` for CPU targets. Not executed: see docs/deployment.md.
ARG PYTHON=python:3.11-slim

FROM ${PYTHON} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
# The two builds of ONNX Runtime share their files, so one goes before the other comes.
RUN python -m venv /opt/tensorsmith \
    && /opt/tensorsmith/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[serve]' \
    && /opt/tensorsmith/bin/pip uninstall --yes onnxruntime-gpu cuda-bindings cuda-pathfinder nvidia-ml-py nvtx \
    && /opt/tensorsmith/bin/pip install --no-cache-dir --constraint /source/constraints.txt onnxruntime

FROM ${PYTHON}
COPY --from=build /opt/tensorsmith /opt/tensorsmith
ENV PATH=/opt/tensorsmith/bin:$PATH
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["tensorsmith", "serve", "--host", "0.0.0.0"]
CMD ["/models/model"]
