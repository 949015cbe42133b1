# Triton and the proxy, on the CPU. compose.yaml adds the GPU; docs/deploy.md lists the settings.
name: wingbeat

x-common: &common
  image: wingbeat
  restart: unless-stopped
  # Longer than the 30 seconds that running requests get.
  stop_grace_period: 40s
  volumes:
    - ${MODEL_DIR:-no-repository}:/model:ro
    - ${HF_CACHE_DIR:-model-cache}:/root/.cache/huggingface
    - ${CONFIG_DIR:-no-config}:/etc/wingbeat:ro
    - state:/root/.local/state/wingbeat

x-model: &model
  WINGBEAT_REPOSITORY: ${MODEL_DIR:+/model}
  WINGBEAT_MODEL: ${WINGBEAT_MODEL:-Qwen/Qwen2.5-Coder-0.5B}
  WINGBEAT_CONFIG:
  WINGBEAT_TOKENIZER:
  WINGBEAT_EDITOR_CONTEXT:
  WINGBEAT_BEGUN_LINES:
  WINGBEAT_NO_PRECOMPUTE:
  WINGBEAT_TEMPERATURE:
  HF_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  HTTP_PROXY:
  http_proxy:
  HTTPS_PROXY:
  https_proxy:
  ALL_PROXY:
  all_proxy:
  NO_PROXY:
  no_proxy:

x-health: &health
  interval: 10s
  timeout: 5s
  # The first start may download a large model.
  start_period: 1h

services:
  triton:
    <<: *common
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [wingbeat-launch, triton, "--grpc-port=${TRITON_PORT:-8001}"]
    environment:
      <<: *model
      WINGBEAT_DEVICE: cpu
      # Docker restarts a container that has exited, but not one that is only unhealthy.
      WINGBEAT_EXIT_ON_FAULT: "1"
      WINGBEAT_DTYPE:
      WINGBEAT_QUANTIZE:
      WINGBEAT_THREADS:
      WINGBEAT_KV_CACHE_SIZE:
      WINGBEAT_IDLE_TIMEOUT:
      WINGBEAT_MEMORY_SHARE:
      WINGBEAT_MAX_BATCH_TOKENS:
      WINGBEAT_MAX_REQUESTS:
      WINGBEAT_NO_PREFIX_CACHE:
      WINGBEAT_NO_SPECULATION:
    ports:
      # compose.http.yaml adds the HTTP port, which any web page could reach by DNS rebinding.
      - ${TRITON_BIND:-127.0.0.1}:${TRITON_PORT:-8001}:${TRITON_PORT:-8001}
      - ${TRITON_BIND:-127.0.0.1}:8002:8002
    healthcheck:
      <<: *health
      test: [CMD, wingbeat-launch, health, "127.0.0.1:8000"]

  proxy:
    <<: *common
    pull_policy: never
    command: [wingbeat-launch, proxy, --host=0.0.0.0, --port=5000]
    environment:
      <<: *model
      WINGBEAT_TRITON: ${TRITON_HOST:-triton}:${TRITON_PORT:-8001}
      WINGBEAT_API_KEY:
      WINGBEAT_USERS:
      # The proxy makes a key for itself unless this is a loopback address.
      WINGBEAT_PUBLISHED_ON: ${API_BIND:-127.0.0.1}
      WINGBEAT_NO_AUTH:
      WINGBEAT_ALLOW_HOST:
      WINGBEAT_ALLOW_ORIGIN:
      WINGBEAT_METRICS_ADDRESS:
      WINGBEAT_CLIENT_TIMEOUT:
      WINGBEAT_DRAIN_TIMEOUT:
      WINGBEAT_LOG:
      WINGBEAT_LOG_REQUESTS:
      WINGBEAT_EXIT_WHEN_IDLE:
    ports:
      - ${API_BIND:-127.0.0.1}:${API_EXTERNAL_PORT:-5000}:5000
    # So that it is stopped first, while its last requests still find Triton.
    depends_on: [triton]
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:5000/health"]

volumes:
  model-cache:
  no-repository:
  no-config:
  state:
