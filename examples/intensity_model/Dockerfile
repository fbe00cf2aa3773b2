# Any image that holds segrely will do; the prep cube's is the smallest.
ARG BASE_IMAGE=localhost/segrely-prep:0.2.0
FROM ${BASE_IMAGE}
COPY --chmod=644 model.py /model.py
ENTRYPOINT ["/opt/segrely/bin/python", "-I", "/model.py"]
