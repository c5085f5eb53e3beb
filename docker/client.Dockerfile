# A device: the base install and a photo. It runs one command and exits, so there is no health to check.
FROM python:3.12-slim
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --create-home --uid 10001 cutline \
    && install -d -o cutline /state
COPY cutline/assets/chelsea.png /photos/
USER cutline
WORKDIR /home/cutline
ENV CUTLINE_HOME=/state
HEALTHCHECK NONE
ENTRYPOINT ["cutline"]
