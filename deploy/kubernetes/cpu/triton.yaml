apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: triton
spec:
  template:
    spec:
      containers:
        - name: triton
          env:
            - { name: WINGBEAT_DEVICE, value: cpu }
            - { name: WINGBEAT_KV_CACHE_SIZE, value: 2GiB }
            - name: WINGBEAT_THREADS
              valueFrom: { resourceFieldRef: { resource: limits.cpu } }
          # With equal requests and limits, the kubelet's static CPU policy reserves these cores.
          resources:
            requests: { cpu: "8", memory: 6Gi }
            limits: { cpu: "8", memory: 6Gi }
