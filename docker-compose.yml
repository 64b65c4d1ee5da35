# `make .env` generates the passwords. docs/deployment.md has the rest.
name: inferq

x-build: &build
  context: .
  dockerfile: ops/Dockerfile
  target: cpu
  args:
    PACKAGES: ${INFERQ_PACKAGES:-}

x-environment: &environment
  INFERQ_REDIS_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  INFERQ_S3_ENDPOINT: http://minio:9000
  INFERQ_S3_PUBLIC_ENDPOINT: ${INFERQ_S3_PUBLIC_ENDPOINT:-http://127.0.0.1:9000}
  INFERQ_BUCKET: inferq
  AWS_ACCESS_KEY_ID: inferq
  AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?run make .env}
  AWS_REGION: us-east-1
  INFERQ_TOKEN: ${INFERQ_TOKEN:?run make .env}
  INFERQ_APP_TOKENS: ${INFERQ_APP_TOKENS:-}
  INFERQ_CORS_ORIGINS: ${INFERQ_CORS_ORIGINS:-}
  INFERQ_FETCH_ALLOW: ${INFERQ_FETCH_ALLOW:-}
  INFERQ_FETCH_PROXY: ${INFERQ_FETCH_PROXY:-}
  INFERQ_FETCH_NO_PROXY: ${INFERQ_FETCH_NO_PROXY:-}
  INFERQ_FETCH_HEADERS: ${INFERQ_FETCH_HEADERS:-}
  INFERQ_FETCH_SKIP_NOAI: ${INFERQ_FETCH_SKIP_NOAI:-}
  INFERQ_USER_AGENT: ${INFERQ_USER_AGENT:-}
  INFERQ_SOURCE_STORES: ${INFERQ_SOURCE_STORES:-}
  INFERQ_OUTPUT_ALLOW: ${INFERQ_OUTPUT_ALLOW:-}
  INFERQ_ALLOW_PYTHON_MODELS: ${INFERQ_ALLOW_PYTHON_MODELS:-}
  INFERQ_LOG_FORMAT: ${INFERQ_LOG_FORMAT:-text}

x-inferq: &inferq
  build: *build
  environment: *environment
  init: true
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
    minio: {condition: service_healthy}

x-worker: &worker
  <<: *inferq
  volumes: ["cache:/data"]
  # INFERQ_GRACE_SECONDS, 20 by default, and time to hand back what is left.
  stop_grace_period: 30s
  healthcheck:
    test: ["CMD", "inferq", "status", "--check"]
    interval: 30s
    timeout: 20s
    start_period: 60s

services:
  redis:
    image: redis:8.2
    command:
      - redis-server
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD:?run make .env}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory
      - ${REDIS_MAXMEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make .env}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD-SHELL", "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 5s
      start_period: 60s

  minio:
    image: pgsty/silo:RELEASE.2026-09-03T13-18-01Z
    command: ["server", "/data", "--address", ":9000"]
    environment:
      MINIO_ROOT_USER: inferq
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?run make .env}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["minio:/data"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:9000/minio/health/live"]
      interval: 5s
      start_period: 60s

  worker:
    <<: *worker
    command: ["worker", "--cpu"]

  gpu-worker:
    <<: *worker
    profiles: ["gpu"]
    build:
      <<: *build
      target: gpu
    command: ["worker", "--gpus", "all"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: ["gpu"]}

  gateway:
    <<: *inferq
    command: ["gateway", "--host", "0.0.0.0", "--port", "8000", "--grpc-port", "8001"]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    healthcheck:
      test: ["CMD-SHELL", "python -c \"import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')\""]
      interval: 10s
      start_period: 30s

  flower:
    <<: *inferq
    command: ["flower", "--host", "0.0.0.0", "--port", "5555"]
    environment:
      <<: *environment
      INFERQ_FLOWER_PASSWORD: ${INFERQ_FLOWER_PASSWORD:?run make .env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: ["CMD-SHELL", "python -c \"import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')\""]
      interval: 10s
      start_period: 30s

volumes:
  redis:
  minio:
  cache:
