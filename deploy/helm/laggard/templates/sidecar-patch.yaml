{{- if .Values.sidecar.patch }}
# Adds the sidecar. Kustomize applies it to its `target`, whatever the kind and the name here.
apiVersion: apps/v1
kind: {{ dir .Values.sidecar.workload }}
metadata:
  name: {{ base .Values.sidecar.workload | quote }}
spec:
  template:
    spec:
      shareProcessNamespace: true
      initContainers:
        {{- include "laggard.sidecar.initContainers" . | nindent 8 }}
      containers:
        - name: {{ quote .Values.sidecar.patch }}
          env:
            {{- include "laggard.sidecar.env" . | nindent 12 }}
          volumeMounts:
            {{- include "laggard.sidecar.volumeMounts" . | nindent 12 }}
      volumes:
        {{- include "laggard.sidecar.volumes" . | nindent 8 }}
{{- end }}
