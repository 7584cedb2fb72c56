apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: laggard
resources: [../laggard, vllm.yaml]  # Or sglang.yaml.
components: [../sidecar]
# Where you pushed the images.
images:
  - {name: laggard-agent, newName: registry.example.com/laggard-agent, newTag: 0.1.0}
  - {name: laggard-collector, newName: registry.example.com/laggard-collector, newTag: 0.1.0}
  - {name: laggard-dashboard, newName: registry.example.com/laggard-dashboard, newTag: 0.1.0}
