# Any image that holds segrely will do; the prep cube's is the smallest. It has NumPy and SciPy.
# For more: RUN /opt/segrely/bin/python -m ensurepip && /opt/segrely/bin/pip3 install ...
ARG BASE_IMAGE=localhost/segrely-prep:0.2.0
FROM ${BASE_IMAGE}
COPY --chmod=644 model.py /model.py
ENTRYPOINT ["/opt/segrely/bin/python", "-I", "/model.py"]
