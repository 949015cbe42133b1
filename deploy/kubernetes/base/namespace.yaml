apiVersion: v1
kind: Namespace
metadata:
  name: wingbeat
  labels:
    # Kubernetes then refuses any pod here that runs as root or keeps a capability.
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
