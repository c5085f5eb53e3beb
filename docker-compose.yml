# CUTLINE_TOKEN=... docker compose up client              prepare, serve, and classify a photo
# CUTLINE_TOKEN=... docker compose up client-gpu          the same on a GPU (the profile `gpu`)
name: cutline

x-token: &token
  CUTLINE_TOKEN: ${CUTLINE_TOKEN:?set CUTLINE_TOKEN to a long random secret}

x-server-image: &server-image
  build: {context: ., dockerfile: docker/server.Dockerfile}

x-server: &server
  <<: *server-image
  environment: *token
  init: true
  restart: unless-stopped
  stop_grace_period: 35s  # the server drains for up to 30
  volumes: ["bundles:/bundles:ro", "server-state:/state"]
  depends_on:
    prepare: {condition: service_completed_successfully}
    token: {condition: service_completed_successfully}

x-client: &client
  build: {context: ., dockerfile: docker/client.Dockerfile}
  entrypoint: [sh, -c, 'CUTLINE_TOKEN=$$(cat /secrets/token) exec cutline "$$@"', cutline]
  volumes: ["client-state:/state", "client-token:/secrets:ro"]

services:
  prepare:
    <<: *server-image
    command: [prepare, "${CUTLINE_MODEL:-timm:resnet18.a1_in1k}", --out, /bundles/model]
    volumes: ["bundles:/bundles"]
    healthcheck: {disable: true}

  # The client gets a token of its own, once. The operator's stays with the server.
  token:
    <<: *server-image
    entrypoint: [sh, -c, "test -s /secrets/token || cutline token add compose > /secrets/token"]
    volumes: ["server-state:/state", "client-token:/secrets"]
    healthcheck: {disable: true}

  server:
    <<: *server
    command: [serve, /bundles/model, --host, 0.0.0.0, --device, cpu]
    ports: ["${CUTLINE_BIND:-127.0.0.1}:8000:8000"]

  client:
    <<: *client
    command: [infer, /photos/chelsea.png, --server, "http://server:8000", --model, model]
    depends_on:
      server: {condition: service_healthy}

  server-gpu:
    <<: *server
    profiles: [gpu]
    command: [serve, /bundles/model, --host, 0.0.0.0, --device, cuda]
    ports: ["${CUTLINE_BIND:-127.0.0.1}:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  client-gpu:
    <<: *client
    profiles: [gpu]
    command: [infer, /photos/chelsea.png, --server, "http://server-gpu:8000", --model, model]
    depends_on:
      server-gpu: {condition: service_healthy}

volumes:
  bundles:
  server-state:
  client-state:
  client-token:
