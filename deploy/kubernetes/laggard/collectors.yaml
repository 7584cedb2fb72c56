# They take what agents and OTLP exporters send, and keep nothing. Scale them freely.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laggard-collector
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-collector}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard-collector}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: laggard-collector}
      containers:
        - name: laggard
          image: laggard-collector
          args: [collector, --config=/etc/laggard/laggard.toml]
      volumes:
        - name: data
          emptyDir: {sizeLimit: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: laggard-collector
spec:
  selector: {app.kubernetes.io/name: laggard-collector}
  ports:
    - {name: http, port: 4318}
    - {name: grpc, port: 4317}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: laggard-collector
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-collector}
