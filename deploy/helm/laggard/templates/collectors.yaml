{{- if include "laggard.installs" . }}
{{- $name := print (include "laggard.name" .) "-collector" }}
# They take what agents and OTLP exporters send, and keep nothing. Scale them freely.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ int .Values.collector.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      {{- with include "laggard.collector.annotations" . }}{{ trim . | nindent 6 }}{{ end }}
    spec:
      {{- include "laggard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      containers:
        - name: laggard
          args: [collector, --config=/etc/laggard/laggard.toml]
          resources: {{ toJson .Values.collector.resources }}
          {{- include "laggard.collector.container" . | nindent 10 }}
      volumes:
        - name: data
          emptyDir: {sizeLimit: 256Mi}
        {{- include "laggard.collector.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: http, port: 4318}
    - {name: grpc, port: 4317}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
{{- end }}
