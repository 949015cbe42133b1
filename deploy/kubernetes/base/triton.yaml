# The replicas are a StatefulSet so that each keeps its name across restarts. Every HAProxy then
# sends a file to the same replica, before and after a rollout.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: triton
spec:
  serviceName: triton
  podManagementPolicy: Parallel
  # Cluster DNS caches an answer for up to 30 s. A rollout waits until HAProxy has the new pod's
  # address before it stops the next pod.
  minReadySeconds: 35
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: triton }
  template:
    metadata:
      labels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: triton }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8002" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # This covers the preStop hook, and the 30 s that Triton gives running requests.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: triton }
      containers:
        - name: triton
          image: wingbeat
          command: [wingbeat, launch, triton]
          envFrom:
            - configMapRef: { name: models }
            # For HF_TOKEN, if the model is private.
            - secretRef: { name: hub-token, optional: true }
          env:
            - { name: HOME, value: /tmp }
            - { name: WINGBEAT_DRAIN_FILE, value: /tmp/draining }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          # Triton opens no port until its models have loaded, which may include a download.
          startupProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            failureThreshold: 720
          # Triton's own health routes can stay green after a GPU fault, so these ask the engine.
          readinessProbe:
            exec: { command: [wingbeat, launch, ready, "127.0.0.1:8000"] }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1
          livenessProbe:
            exec: { command: [wingbeat, launch, health, "127.0.0.1:8000"] }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # While this file exists, the replica fails its readiness check and still serves every
          # call. So HAProxy has stopped sending calls by the time that Triton gets SIGTERM.
          lifecycle:
            preStop:
              exec: { command: [sh, -c, 'touch "$WINGBEAT_DRAIN_FILE" && sleep 3'] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: model-cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: model-cache
          persistentVolumeClaim: { claimName: model-cache }
        - name: tmp
          emptyDir: {}
---
# This headless Service gives each replica the DNS name triton-N.triton.
apiVersion: v1
kind: Service
metadata:
  name: triton
spec:
  clusterIP: None
  # HAProxy's own check decides which replicas get calls, since it reacts faster than DNS.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: triton }
  ports:
    - { name: http, port: 8000 }
    - { name: grpc, port: 8001 }
    - { name: metrics, port: 8002 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: triton }
---
# This needs an adapter that serves Prometheus's metrics to Kubernetes, such as prometheus-adapter.
# Do not scale on nv_inference_pending_request_count. It stays near 0 under any load, because
# Triton hands each request to the engine at once, and the request waits in the engine's queue.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: triton }
  minReplicas: 2
  # For more, add server lines to haproxy.cfg.
  maxReplicas: 32
  metrics:
    - type: Pods
      pods:
        metric: { name: wingbeat_requests_queued }
        target: { type: AverageValue, averageValue: 500m }
  behavior:
    # A replica that is removed takes its prefix cache with it, so the fleet shrinks slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
