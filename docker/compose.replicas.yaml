# One Triton on each of GPUs 0 and 1, whatever GPUS says, behind HAProxy. For another GPU, add a
# service here, name it under the balancer's depends_on, and add its line to haproxy.cfg.
name: wingbeat

x-replica: &replica
  extends: { file: compose.yaml, service: triton }
  command: [wingbeat-launch, triton]

services:
  triton-0:
    <<: *replica
    ports: !reset []
    environment: { CUDA_VISIBLE_DEVICES: "0" }

  triton-1:
    <<: *replica
    # The first replica builds the image.
    build: !reset null
    pull_policy: never
    ports: !reset []
    environment: { CUDA_VISIBLE_DEVICES: "1" }

  balancer:
    image: haproxy:2.6
    restart: unless-stopped
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on: [triton-0, triton-1]

  proxy:
    extends: { file: compose.yaml, service: proxy }
    environment: { WINGBEAT_TRITON: "balancer:8001" }
    depends_on: !override [balancer]

volumes:
  model-cache:
  no-repository:
  no-config:
  state:
