# The model cube. Build it with `segrely benchmark build`, or from the top of a checkout:
#   docker build --file mlcubes/model/Dockerfile .

# Any image that has Python 3.11 with its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# Offline, fill mlcubes/wheels and give "--no-index --find-links /mlcubes/wheels".
ARG PIP_OPTIONS=""
# Copied, since Podman's cache would not notice a change in a mounted file.
COPY mlcubes/install-packages mlcubes/compile mlcubes/strip-symbols mlcubes/requirements.txt /recipe/
RUN --mount=type=bind,source=mlcubes,target=/mlcubes \
    cd /recipe && sh install-packages ${PIP_OPTIONS} -r requirements.txt && python3 strip-symbols

# So far this is the prep image, whose layers it shares.
COPY mlcubes/metrics/requirements.txt /recipe/metrics/
RUN --mount=type=bind,source=mlcubes,target=/mlcubes \
    cd /recipe && sh install-packages ${PIP_OPTIONS} -r metrics/requirements.txt && python3 strip-symbols

# These wheels carry the CUDA libraries, so a site needs only the driver. They keep their symbols.
ARG TORCH="-r model/torch.txt"
# For a model without torch, give an empty TORCH and "-r model/onnx.txt".
ARG PACKAGES="-r model/requirements.txt"
COPY mlcubes/model/requirements.txt mlcubes/model/onnx.txt mlcubes/model/torch.txt /recipe/model/
RUN --mount=type=bind,source=mlcubes,target=/mlcubes \
    cd /recipe && sh install-packages ${PIP_OPTIONS} ${TORCH} ${PACKAGES}

COPY src/segrely schemas/segrely prep/segrely model/segrely metrics/segrely /opt/segrely/src/segrely/
RUN chmod -R a+rX /opt/segrely/src && python3 /recipe/compile /opt/segrely/src

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# ONNX Runtime would otherwise report to its maker.
ENV ORT_DISABLE_TELEMETRY=1

# Without a task, it runs as a BraTS challenge container, on the weights in /model.
# -I keeps out the host's Python settings and packages, which Singularity lets in.
ENTRYPOINT ["/opt/segrely/bin/python", "-I", "-X", "utf8", "-m", "segrely.app.cubes", "model"]
