# The table server. From the root of the checkout:
#   docker build -f deploy/server.Dockerfile -t gemm-dispatch-server .
FROM python:3.12-slim

RUN --mount=target=/source,rw \
    python3 -m pip install --no-cache-dir -r /source/deploy/server-requirements.txt \
    && python3 -m pip install --no-cache-dir --no-deps /source
RUN useradd --uid 10001 tuner && install -d -o tuner /data

USER 10001
ENV TUNER_DATA=/data
EXPOSE 8642
ENTRYPOINT ["tuner", "serve"]
CMD ["--host", "0.0.0.0"]
