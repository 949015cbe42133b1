apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: triton
spec:
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: triton
          env:
            - { name: WINGBEAT_DEVICE, value: "cuda:all" }
            # Only a new process recovers from a CUDA fault, so Triton exits after one.
            - { name: WINGBEAT_EXIT_ON_FAULT, value: "1" }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
