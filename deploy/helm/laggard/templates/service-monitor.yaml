{{- if and (include "laggard.installs" .) .Values.serviceMonitor.enabled }}
{{- $evaluator := print (include "laggard.name" .) "-evaluator" }}
# The evaluator counts for all collectors, from the store.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "laggard.name" . }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $evaluator }}}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ include "laggard.scheme" . }}
      interval: {{ quote .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ quote .Values.secretName }}, key: read-token}
      {{- with .Values.tlsSecretName }}
      tlsConfig:
        serverName: {{ $evaluator }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
