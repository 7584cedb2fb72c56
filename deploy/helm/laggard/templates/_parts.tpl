{{/* What the collectors, the evaluator and the dashboard share. */}}

{{- define "laggard.name" -}}
{{ ternary .Release.Name (print .Release.Name "-laggard") (contains "laggard" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "laggard.installs" -}}
{{ if not (or .Values.sidecar.patch .Values.sidecar.only) }}true{{ end }}
{{- end }}

{{- define "laggard.scheme" -}}
{{ if .Values.tlsSecretName }}https{{ else }}http{{ end }}
{{- end }}

{{/* It takes the context and the part. */}}
{{- define "laggard.image" -}}
{{- $root := first . -}}
{{ with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}laggard-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{- define "laggard.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "laggard.confined" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "laggard.env" -}}
- {name: LAGGARD_READ_TOKEN_FILE, value: /run/secrets/laggard/read-token}
{{- if .Values.tlsSecretName }}
- {name: LAGGARD_TLS_CERT, value: /run/secrets/laggard-tls/tls.crt}
- {name: LAGGARD_TLS_KEY, value: /run/secrets/laggard-tls/tls.key}
- {name: LAGGARD_TLS_CA, value: /run/secrets/laggard-tls/ca.crt}
{{- end }}
{{- end }}

{{- define "laggard.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
{{- if .Values.tlsSecretName }}
- {name: tls, mountPath: /run/secrets/laggard-tls, readOnly: true}
{{- end }}
{{- end }}

{{/* It takes the context, and then the tokens that the pod gets. */}}
{{- define "laggard.volumes" -}}
{{- $values := (first .).Values -}}
- name: tmp
  emptyDir: {sizeLimit: 256Mi}
- name: tokens
  secret:
    secretName: {{ quote $values.secretName }}
    items:
      {{- range rest . }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- with $values.tlsSecretName }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{/* Both kinds of collector. */}}

{{- define "laggard.collector.annotations" -}}
{{- with .Values.config }}
annotations: {laggard/config: {{ sha256sum . | quote }}}  # So that a change restarts it.
{{- end }}
{{- end }}

{{/* It ends in `env`, to which more may be added. */}}
{{- define "laggard.collector.container" -}}
{{- $scheme := include "laggard.scheme" . | upper -}}
image: {{ include "laggard.image" (list . "collector") | quote }}
ports:
  - {name: http, containerPort: 4318}
  - {name: grpc, containerPort: 4317}
# `?alive` also passes while the store is upgraded or away, which no restart would mend.
startupProbe:
  httpGet: {path: "/healthz?alive", port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: 120
livenessProbe:
  httpGet: {path: "/healthz?alive", port: http, scheme: {{ $scheme }}}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 3
securityContext:
  {{- include "laggard.confined" . | nindent 2 }}
volumeMounts:
  - {name: data, mountPath: /var/lib/laggard}
  - {name: config, mountPath: /etc/laggard, readOnly: true}
  {{- include "laggard.mounts" . | nindent 2 }}
env:
  - name: LAGGARD_CLICKHOUSE
    valueFrom: {secretKeyRef: {name: {{ quote .Values.secretName }}, key: clickhouse}}
  - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
  {{- include "laggard.env" . | nindent 2 }}
{{- end }}

{{- define "laggard.collector.volumes" -}}
- name: config
  configMap: {name: {{ include "laggard.name" . }}}
{{ include "laggard.volumes" (list . "write-token" "read-token") }}
{{- end }}
