# A fleet on CPUs: kubectl apply --kustomize deploy/kubernetes/cpu
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: wingbeat
resources:
  - ../base
patches:
  - path: triton.yaml

# Build docker/Dockerfile, push the image to your registry, and name it here.
images:
  - { name: wingbeat, newName: registry.example.com/wingbeat, newTag: 0.3.0 }
