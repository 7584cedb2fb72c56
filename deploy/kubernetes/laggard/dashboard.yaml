# Written by deploy/render.sh from the Helm chart (c89b46f0746cd437). Edit your own copy as you like.
apiVersion: v1
kind: Service
metadata:
  name: laggard-dashboard
spec:
  selector: {app.kubernetes.io/name: laggard-dashboard}
  ports: [{name: http, port: 8501}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laggard-dashboard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard-dashboard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: laggard
          image: "laggard-dashboard:latest"
          args:
            - dashboard
            - --collector=http://laggard-evaluator:4318  # Only it knows the alerts.
            - "--dashboard-url=http://127.0.0.1:8501"
          env:
            - {name: LAGGARD_READ_TOKEN_FILE, value: /run/secrets/laggard/read-token}
          ports: [{name: http, containerPort: 8501}]
          readinessProbe:
            tcpSocket: {port: http}
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"250m","memory":"512Mi"}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        - name: tokens
          secret:
            secretName: "laggard"
            items:
              - {key: read-token, path: read-token}
