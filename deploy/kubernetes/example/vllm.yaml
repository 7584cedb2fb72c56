# An ordinary vLLM Deployment. Only its label is for Laggard.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  labels:
    laggard/record: "true"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, app.kubernetes.io/version: "1"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # The Service below would set VLLM_PORT, which vLLM reads.
      terminationGracePeriodSeconds: 60  # The agent gets what the engine leaves of it, and needs 15.
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
          ports: [{name: http, containerPort: 8000}]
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
  name: vllm
spec:
  selector: {app.kubernetes.io/name: vllm}
  ports: [{name: http, port: 8000}]
