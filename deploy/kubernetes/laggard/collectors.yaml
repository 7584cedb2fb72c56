# Written by deploy/render.sh from the Helm chart (c89b46f0746cd437). Edit your own copy as you like.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: laggard-collector
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-collector}
---
apiVersion: v1
kind: Service
metadata:
  name: laggard-collector
spec:
  selector: {app.kubernetes.io/name: laggard-collector}
  ports:
    - {name: http, port: 4318}
    - {name: grpc, port: 4317}
---
# They take what agents and OTLP exporters send, and keep nothing. Scale them freely.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laggard-collector
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: laggard-collector}
  template:
    metadata:
      labels: {app.kubernetes.io/name: laggard-collector}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: laggard-collector}
      containers:
        - name: laggard
          args: [collector, --config=/etc/laggard/laggard.toml]
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"1","memory":"1Gi"}}
          image: "laggard-collector:latest"
          ports:
            - {name: http, containerPort: 4318}
            - {name: grpc, containerPort: 4317}
          # `?alive` also passes while the store is upgraded or away, which no restart would mend.
          startupProbe:
            httpGet: {path: "/healthz?alive", port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: "/healthz?alive", port: http, scheme: HTTP}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTP}
            periodSeconds: 5
            timeoutSeconds: 3
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/laggard}
            - {name: config, mountPath: /etc/laggard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: tokens, mountPath: /run/secrets/laggard, readOnly: true}
          env:
            - name: LAGGARD_CLICKHOUSE
              valueFrom: {secretKeyRef: {name: "laggard", key: clickhouse}}
            - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
            - {name: LAGGARD_READ_TOKEN_FILE, value: /run/secrets/laggard/read-token}
      volumes:
        - name: data
          emptyDir: {sizeLimit: 256Mi}
        - name: config
          configMap: {name: laggard}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        - name: tokens
          secret:
            secretName: "laggard"
            items:
              - {key: write-token, path: write-token}
              - {key: read-token, path: read-token}
