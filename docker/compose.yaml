# Triton on the GPUs in GPUS, and the proxy. docs/deploy.md lists the settings.
name: wingbeat

x-model: &model
  WINGBEAT_MODEL: ${WINGBEAT_MODEL:-Qwen/Qwen2.5-Coder-1.5B}

services:
  triton:
    extends: { file: compose.cpu.yaml, service: triton }
    environment:
      <<: *model
      WINGBEAT_DEVICE: cuda:all
      WINGBEAT_CUDA_TUNING:
      CUDA_VISIBLE_DEVICES: ${GPUS:-0}
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  proxy:
    extends: { file: compose.cpu.yaml, service: proxy }
    environment: *model

volumes:
  model-cache:
  no-repository:
  no-config:
  state:
