# What the CPU and the GPU fleet have in common. Apply ../cpu or ../gpu, not this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespace.yaml
  - model-cache.yaml
  - triton.yaml
  - balancer.yaml
  - proxy.yaml
  - network-policy.yaml

configMapGenerator:
  # Triton and the proxy both get these variables, so they agree on the models.
  - name: models
    literals:
      - WINGBEAT_MODEL=Qwen/Qwen2.5-Coder-0.5B
      - HF_HOME=/cache
  - name: balancer
    files:
      - haproxy.cfg
