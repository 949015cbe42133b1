# Triton, the balancer and the metrics ports ask for no key, so only the proxy's API is open to all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: wingbeat
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: wingbeat }
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 5000
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: wingbeat }
    # Name the namespace that your Prometheus runs in.
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports:
        - port: 8002
        - port: 9100
