{{/*
What an engine's pod gets, beside `shareProcessNamespace: true`. It is the same for vLLM and SGLang.

Nothing here may keep the engine from starting or take its pod out of service: no probe, no hook, no container that can
fail, no Secret that must exist.
*/}}

{{- define "laggard.sidecar.container" -}}
image: {{ include "laggard.image" (list . "agent") | quote }}
imagePullPolicy: IfNotPresent
resources:
  requests: {{ toJson .Values.sidecar.resources }}
  limits: {{ toJson .Values.sidecar.resources }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: {{ int .Values.sidecar.group }}  # The socket admits its group.
  seccompProfile: {type: RuntimeDefault}
  {{- include "laggard.confined" . | nindent 2 }}
{{- end }}

{{- define "laggard.sidecar.initContainers" -}}
{{- $own := printf "%s://%s-collector.%s.svc:4318" (include "laggard.scheme" .) (include "laggard.name" .) .Release.Namespace -}}
# Not the sidecar's job: the engine would not wait for that, and could start before the copy is whole.
- name: laggard-recorder
  {{- include "laggard.sidecar.container" . | nindent 2 }}
  command:
    - sh
    - -c
    - timeout -s KILL 30 laggard recorder /laggard/recorder || echo "the engine runs without Laggard"
  volumeMounts:
    - {name: laggard-hand-over, mountPath: /laggard}
- name: laggard-agent
  {{- include "laggard.sidecar.container" . | nindent 2 }}
  restartPolicy: Always
  command: [sh, /opt/laggard/sidecar.sh]
  env:
    - name: POD
      valueFrom: {fieldRef: {fieldPath: metadata.name}}
    - name: NAMESPACE
      valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
    - name: NODE
      valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
    - name: VERSION
      valueFrom: {fieldRef: {fieldPath: "metadata.labels['app.kubernetes.io/version']"}}
    - name: MEMORY_LIMIT_MIB
      valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}
    - {name: LAGGARD_COLLECTOR, value: {{ .Values.sidecar.collector | default $own | quote }}}
    - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
    {{- if .Values.tlsSecretName }}
    - {name: LAGGARD_TLS_CA, value: /run/secrets/laggard-tls/ca.crt}
    {{- end }}
    # Pods of two namespaces can have one name.
    - {name: LAGGARD_REPLICA, value: $(POD).$(NAMESPACE)}
    - {name: LAGGARD_LABELS, value: '{"pod": "$(POD)", "node": "$(NODE)", "version": "$(VERSION)"}'}
    - {name: LAGGARD_SPOOL_MB, value: "{{ int .Values.sidecar.spoolMb }}"}
    {{- if .Values.sidecar.gpus }}
    # NVML without claiming a GPU. It shows all of the node's.
    - {name: NVIDIA_VISIBLE_DEVICES, value: all}
    - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
    {{- end }}
    - {name: LAGGARD_OWN_GPUS, value: "true"}
  volumeMounts:
    - {name: laggard-hand-over, mountPath: /laggard}
    - {name: laggard-spool, mountPath: /var/lib/laggard}
    - {name: laggard-token, mountPath: /run/secrets/laggard, readOnly: true}
    {{- if .Values.tlsSecretName }}
    - {name: laggard-tls, mountPath: /run/secrets/laggard-tls, readOnly: true}
    {{- end }}
{{- end }}

{{/* This and the next are for the engine's own container. */}}
{{- define "laggard.sidecar.env" -}}
- {name: PYTHONPATH, value: /laggard/recorder}
- {name: LAGGARD_SOCKET, value: /laggard/agent.sock}
{{- end }}

{{- define "laggard.sidecar.volumeMounts" -}}
- {name: laggard-hand-over, mountPath: /laggard, readOnly: true}
{{- end }}

{{- define "laggard.sidecar.volumes" -}}
- name: laggard-hand-over
  emptyDir: {sizeLimit: 64Mi}
# A pod that exceeds this is evicted, so it is twice LAGGARD_SPOOL_MB.
- name: laggard-spool
  emptyDir: {sizeLimit: {{ mul 2 .Values.sidecar.spoolMb }}Mi}
- name: laggard-token
  secret:
    secretName: {{ quote .Values.secretName }}
    optional: true
    items: [{key: write-token, path: write-token}]
{{- with .Values.tlsSecretName }}
- name: laggard-tls
  secret:
    secretName: {{ quote . }}
    optional: true
    items: [{key: ca.crt, path: ca.crt}]
{{- end }}
{{- end }}
