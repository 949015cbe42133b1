apiVersion: apps/v1
kind: Deployment
metadata:
  name: balancer
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: balancer }
  template:
    metadata:
      labels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: balancer }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The image's stop signal is SIGUSR1, on which HAProxy lets its running calls finish.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: haproxy
          image: haproxy:2.6
          env:
            - name: POD_NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
          ports:
            - { name: grpc, containerPort: 8001 }
            - { name: health, containerPort: 8404 }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          startupProbe:
            httpGet: { path: /live, port: health }
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /ready, port: health }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /live, port: health }
          # New connections keep arriving until every node has removed this pod from the Service.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /usr/local/etc/haproxy, readOnly: true }
      volumes:
        - name: config
          configMap: { name: balancer }
---
apiVersion: v1
kind: Service
metadata:
  name: balancer
spec:
  selector: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: balancer }
  ports:
    - { name: grpc, port: 8001 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: balancer
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: balancer }
