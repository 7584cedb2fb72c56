{{- if include "laggard.installs" . }}
{{- $url := .Values.dashboard.url | trimSuffix "/" | toJson }}
{{- range $source := uniq .Values.grafana.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "laggard.name" $ }}-grafana-{{ $source }}
  labels: {{ toJson $.Values.grafana.labels }}
data:
  {{- range $path, $_ := $.Files.Glob (print "dashboards/" $source "/*.json") }}
  laggard-{{ $source }}-{{ base $path }}: {{ $.Files.Get $path | replace "\"http://127.0.0.1:8501\"" $url | fromJson | toRawJson | quote }}
  {{- else }}
  {{- fail "The chart has no dashboards: its folder `dashboards` needs a checkout with symbolic links" }}
  {{- end }}
{{- end }}
{{- end }}
