{{- if include "laggard.installs" . }}
{{- $name := print (include "laggard.name" .) "-evaluator" }}
# The one collector that joins, rolls up and alerts, and the one that Prometheus scrapes. A StatefulSet, since
# a Deployment may run two for a while.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      {{- with include "laggard.collector.annotations" . }}{{ trim . | nindent 6 }}{{ end }}
    spec:
      {{- include "laggard.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: laggard
          args:
            - collector
            - --config=/etc/laggard/laggard.toml
            - --evaluate
            {{- range .Values.evaluator.objectives }}
            - {{ print "--slo=" . | quote }}
            {{- end }}
            - {{ print "--dashboard-url=" .Values.dashboard.url | quote }}
          resources: {{ toJson .Values.evaluator.resources }}
          {{- include "laggard.collector.container" . | nindent 10 }}
            {{- with .Values.evaluator.histograms }}
            - {name: LAGGARD_HISTOGRAMS, value: {{ uniq . | toJson | quote }}}
            {{- end }}
            - name: LAGGARD_WEBHOOK
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: webhook, optional: true}}
            - name: LAGGARD_WEBHOOK_SECRET
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: webhook-secret, optional: true}}
      volumes:
        {{- include "laggard.collector.volumes" . | nindent 8 }}
  # The alerts' state and the webhooks' outboxes.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.evaluator.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.evaluator.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {app.kubernetes.io/name: {{ $name }}}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  publishNotReadyAddresses: true  # Its /metrics and alerts say that the store is away.
  ports: [{name: http, port: 4318}]
{{- end }}
