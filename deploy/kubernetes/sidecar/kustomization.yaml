# Adds Laggard to each Deployment or StatefulSet with the label laggard/record. The engine's container is named `vllm`
# if the label is "true", and `sglang` if it is sglang.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pod.yaml
    target:
      kind: Deployment|StatefulSet
      labelSelector: laggard/record=true
  - path: sglang.yaml
    target:
      kind: Deployment|StatefulSet
      labelSelector: laggard/record=sglang
