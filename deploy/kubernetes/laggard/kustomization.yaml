# What a cluster needs once. It expects the Secret `laggard` and a ClickHouse server: see docs/deploy/README.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: laggard
resources: [namespace.yaml, collectors.yaml, evaluator.yaml, dashboard.yaml]
# Both kinds of collector read it. A change restarts them.
configMapGenerator:
  - name: laggard
    files: [laggard.toml]
