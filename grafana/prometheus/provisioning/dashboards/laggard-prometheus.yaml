apiVersion: 1
providers:
  - name: laggard-prometheus
    folder: Laggard
    type: file
    options:
      path: /etc/grafana/laggard/prometheus/dashboards
