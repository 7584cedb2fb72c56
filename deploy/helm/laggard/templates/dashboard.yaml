{{- if include "laggard.installs" . }}
{{- $name := print (include "laggard.name" .) "-dashboard" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      {{- include "laggard.pod" . | nindent 6 }}
      containers:
        - name: laggard
          image: {{ include "laggard.image" (list . "dashboard") | quote }}
          args:
            - dashboard
            - --collector={{ include "laggard.scheme" . }}://{{ include "laggard.name" . }}-evaluator:4318  # Only it knows the alerts.
            - {{ print "--dashboard-url=" .Values.dashboard.url | quote }}
          env:
            {{- include "laggard.env" . | nindent 12 }}
          ports: [{name: http, containerPort: 8501}]
          readinessProbe:
            tcpSocket: {port: http}
          resources: {{ toJson .Values.dashboard.resources }}
          securityContext:
            {{- include "laggard.confined" . | nindent 12 }}
          volumeMounts:
            {{- include "laggard.mounts" . | nindent 12 }}
      volumes:
        {{- include "laggard.volumes" (list . "read-token") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports: [{name: http, port: 8501}]
{{- end }}
