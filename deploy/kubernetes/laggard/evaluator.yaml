# Written by deploy/render.sh from the Helm chart (c89b46f0746cd437). Edit your own copy as you like.
apiVersion: v1
kind: Service
metadata:
  name: laggard-evaluator
  labels: {app.kubernetes.io/name: laggard-evaluator}
spec:
  selector: {app.kubernetes.io/name: laggard-evaluator}
  publishNotReadyAddresses: true  # Its /metrics and alerts say that the store is away.
  ports: [{name: http, port: 4318}]
---
# The one collector that joins, rolls up and alerts, and the one that Prometheus scrapes. A StatefulSet, since
# a Deployment may run two for a while.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: laggard-evaluator
spec:
  replicas: 1
  serviceName: laggard-evaluator
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-evaluator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard-evaluator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 60
      containers:
        - name: laggard
          args:
            - collector
            - --config=/etc/laggard/laggard.toml
            - --evaluate
            - "--slo=ttft p99 < 2s for 5m"
            - "--dashboard-url=http://127.0.0.1:8501"
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"1","memory":"1Gi"}}
          image: "laggard-collector:latest"
          ports:
            - {name: http, containerPort: 4318}
            - {name: grpc, containerPort: 4317}
          # `?alive` also passes while the store is upgraded or away, which no restart would mend.
          startupProbe:
            httpGet: {path: "/healthz?alive", port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: "/healthz?alive", port: http, scheme: HTTP}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/laggard}
            - {name: config, mountPath: /etc/laggard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
          env:
            - name: LAGGARD_CLICKHOUSE
              valueFrom: {secretKeyRef: {name: "laggard", key: clickhouse}}
            - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
            - {name: LAGGARD_READ_TOKEN_FILE, value: /run/secrets/laggard/read-token}
            - name: LAGGARD_WEBHOOK
              valueFrom: {secretKeyRef: {name: "laggard", key: webhook, optional: true}}
            - name: LAGGARD_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: "laggard", key: webhook-secret, optional: true}}
      volumes:
        - name: config
          configMap: {name: laggard}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        - name: tokens
          secret:
            secretName: "laggard"
            items:
              - {key: write-token, path: write-token}
              - {key: read-token, path: read-token}
  # The alerts' state and the webhooks' outboxes.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: "1Gi"}
