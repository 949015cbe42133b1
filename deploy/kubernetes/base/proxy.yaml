apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: proxy }
  template:
    metadata:
      labels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: proxy }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # This covers the preStop hook, and the 25 s that the proxy gives running requests.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: proxy
          image: wingbeat
          command: [wingbeat, serve]
          envFrom:
            - configMapRef: { name: models }
            - secretRef: { name: hub-token, optional: true }
          env:
            - { name: HOME, value: /tmp }
            - { name: WINGBEAT_HOST, value: 0.0.0.0 }
            - { name: WINGBEAT_TRITON, value: "balancer:8001" }
            - { name: WINGBEAT_METRICS_ADDRESS, value: "0.0.0.0:9100" }
            # The proxy rereads this file when the Secret changes.
            - { name: WINGBEAT_USERS, value: /etc/wingbeat/users.txt }
            - { name: WINGBEAT_LOG_REQUESTS, value: "true" }
          ports:
            - { name: http, containerPort: 5000 }
            - { name: metrics, containerPort: 9100 }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 4Gi }
          # The proxy opens its port once it has the tokenizer, which may have to be downloaded.
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 5
            failureThreshold: 720
          # This passes while at least one of the models can be served.
          readinessProbe:
            httpGet: { path: /health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          # New connections keep arriving until every node has removed this pod from the Service.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: model-cache, mountPath: /cache }
            - { name: users, mountPath: /etc/wingbeat, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: model-cache
          persistentVolumeClaim: { claimName: model-cache }
        # kubectl --namespace wingbeat create secret generic users --from-file=users.txt
        - name: users
          secret: { secretName: users }
        - name: tmp
          emptyDir: {}
---
# Point an Ingress or a Gateway with TLS at this Service.
apiVersion: v1
kind: Service
metadata:
  name: proxy
spec:
  selector: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: proxy }
  ports:
    - { name: http, port: 5000 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: wingbeat, app.kubernetes.io/component: proxy }
