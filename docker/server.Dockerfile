# Prepares and serves bundles. PyPI's torch brings its own CUDA libraries, so this is the GPU image as well.
FROM python:3.12-slim
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir --constraint /source/constraints.txt "/source[server,prepare,models]" \
    && useradd --create-home --uid 10001 cutline \
    && install -d -o cutline /bundles /state /secrets
USER cutline
WORKDIR /home/cutline
# The image has no C compiler, which torch would otherwise look for on CUDA.
ENV CUTLINE_HOME=/state TORCH_DISABLE_NATIVE_JIT=1
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health/ready')"]
ENTRYPOINT ["cutline"]
CMD ["serve", "/bundles/model", "--host", "0.0.0.0"]
