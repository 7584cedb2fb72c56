# Written by deploy/render.sh from the Helm chart (c89b46f0746cd437). Edit your own copy as you like.
# Adds the sidecar. Kustomize applies it to its `target`, whatever the kind and the name here.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "any"
spec:
  template:
    spec:
      shareProcessNamespace: true
      initContainers:
        # Not the sidecar's job: the engine would not wait for that, and could start before the copy is whole.
        - name: laggard-recorder
          image: "laggard-agent:latest"
          imagePullPolicy: IfNotPresent
          resources:
            requests: {"cpu":"500m","memory":"1Gi"}
            limits: {"cpu":"500m","memory":"1Gi"}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 0  # The socket admits its group.
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          command:
            - sh
            - -c
            - timeout -s KILL 30 laggard recorder /laggard/recorder || echo "the engine runs without Laggard"
          volumeMounts:
            - {name: laggard-hand-over, mountPath: /laggard}
        - name: laggard-agent
          image: "laggard-agent:latest"
          imagePullPolicy: IfNotPresent
          resources:
            requests: {"cpu":"500m","memory":"1Gi"}
            limits: {"cpu":"500m","memory":"1Gi"}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 0  # The socket admits its group.
            seccompProfile: {type: RuntimeDefault}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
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
            - {name: LAGGARD_COLLECTOR, value: "http://laggard-collector.laggard.svc:4318"}
            - {name: LAGGARD_WRITE_TOKEN_FILE, value: /run/secrets/laggard/write-token}
            # Pods of two namespaces can have one name.
            - {name: LAGGARD_REPLICA, value: $(POD).$(NAMESPACE)}
            - {name: LAGGARD_LABELS, value: '{"pod": "$(POD)", "node": "$(NODE)", "version": "$(VERSION)"}'}
            - {name: LAGGARD_SPOOL_MB, value: "512"}
            # NVML without claiming a GPU. It shows all of the node's.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: LAGGARD_OWN_GPUS, value: "true"}
          volumeMounts:
            - {name: laggard-hand-over, mountPath: /laggard}
            - {name: laggard-spool, mountPath: /var/lib/laggard}
            - {name: laggard-token, mountPath: /run/secrets/laggard, readOnly: true}
      containers:
        - name: "vllm"
          env:
            - {name: PYTHONPATH, value: /laggard/recorder}
            - {name: LAGGARD_SOCKET, value: /laggard/agent.sock}
          volumeMounts:
            - {name: laggard-hand-over, mountPath: /laggard, readOnly: true}
      volumes:
        - name: laggard-hand-over
          emptyDir: {sizeLimit: 64Mi}
        # A pod that exceeds this is evicted, so it is twice LAGGARD_SPOOL_MB.
        - name: laggard-spool
          emptyDir: {sizeLimit: 1024Mi}
        - name: laggard-token
          secret:
            secretName: "laggard"
            optional: true
            items: [{key: write-token, path: write-token}]
