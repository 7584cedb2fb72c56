# Adds Laggard to each Deployment or StatefulSet with the label laggard/record=true. Its engine's container is `vllm`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pod.yaml
    target:
      kind: Deployment|StatefulSet
      labelSelector: laggard/record=true
