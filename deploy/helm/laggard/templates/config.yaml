{{- if include "laggard.installs" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "laggard.name" . }}
data:
  laggard.toml: {{ quote .Values.config }}
{{- end }}
