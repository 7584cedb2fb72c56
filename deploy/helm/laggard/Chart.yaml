apiVersion: v2
name: laggard
description: Says why the P99 of a served model is bad
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"  # For sidecars that outlive their engine.
