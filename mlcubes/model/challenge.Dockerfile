# The model image with its weights inside, as a BraTS challenge wants it. Build it with
# `segrely benchmark build --challenge`, whose context holds the folder `model`.
ARG MODEL_IMAGE
FROM ${MODEL_IMAGE}

COPY model /model
