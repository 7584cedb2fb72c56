# The one collector that stores verdicts and sends alerts, and the one that Prometheus scrapes. A StatefulSet, since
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
      containers:
        - name: laggard
          image: laggard-collector
          args:
            - collector
            - --config=/etc/laggard/laggard.toml
            - --evaluate
            - --slo=ttft p99 < 2s for 5m
            - --dashboard-url=http://127.0.0.1:8501
          env:
            - name: LAGGARD_WEBHOOK
              valueFrom: {secretKeyRef: {name: laggard, key: webhook, optional: true}}
            - name: LAGGARD_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: laggard, key: webhook-secret, optional: true}}
  # The alerts' state and the webhooks' outboxes.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: laggard-evaluator
spec:
  selector: {app.kubernetes.io/name: laggard-evaluator}
  publishNotReadyAddresses: true  # Its /metrics and alerts say that the store is away.
  ports: [{name: http, port: 4318}]
