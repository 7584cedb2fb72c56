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
      containers:
        - name: laggard
          image: laggard-dashboard
          args:
            - dashboard
            - --collector=http://laggard-evaluator:4318  # Only it knows the alerts.
            - --read-token-file=/run/secrets/laggard/read-token
          ports: [{name: http, containerPort: 8501}]
          readinessProbe:
            tcpSocket: {port: http}
          volumeMounts:
            - {name: token, mountPath: /run/secrets/laggard, readOnly: true}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
      volumes:
        - name: token
          secret:
            secretName: laggard
            items: [{key: read-token, path: read-token}]
---
apiVersion: v1
kind: Service
metadata:
  name: laggard-dashboard
spec:
  selector: {app.kubernetes.io/name: laggard-dashboard}
  ports: [{name: http, port: 8501}]
