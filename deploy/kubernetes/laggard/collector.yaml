# What both kinds of collector have.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 60
      containers:
        - name: laggard
          env:
            - name: LAGGARD_CLICKHOUSE
              valueFrom: {secretKeyRef: {name: laggard, key: clickhouse}}
            - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
            - {name: LAGGARD_READ_TOKEN_FILE, value: /run/secrets/laggard/read-token}
          ports:
            - {name: http, containerPort: 4318}
            - {name: grpc, containerPort: 4317}
          # `?alive` also passes while the store is upgraded or away, which no restart would mend.
          startupProbe:
            httpGet: {path: "/healthz?alive", port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: "/healthz?alive", port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          volumeMounts:
            - {name: data, mountPath: /var/lib/laggard}
            - {name: config, mountPath: /etc/laggard, readOnly: true}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
      volumes:
        - name: config
          configMap: {name: laggard}
        - name: tokens
          secret:
            secretName: laggard
            items: [{key: write-token, path: write-token}, {key: read-token, path: read-token}]
