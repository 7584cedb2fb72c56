# An ordinary SGLang Deployment. Only its label is for Laggard.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
  labels:
    laggard/record: sglang
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sglang}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sglang, app.kubernetes.io/version: "1"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # The agent gets what the engine leaves of it, and needs 15.
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [sglang, serve]
          args: [--model-path=HuggingFaceTB/SmolLM2-135M-Instruct, --host=0.0.0.0, --port=30000]
          env:
            - {name: HOME, value: /tmp}  # For its caches, since it does not run as root.
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
          ports: [{name: http, containerPort: 30000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            runAsNonRoot: true
            runAsUser: 2000
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sglang
spec:
  selector: {app.kubernetes.io/name: sglang}
  ports: [{name: http, port: 30000}]
