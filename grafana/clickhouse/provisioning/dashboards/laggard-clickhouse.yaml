apiVersion: 1
providers:
  - name: laggard-clickhouse
    folder: Laggard
    type: file
    options:
      path: /etc/grafana/laggard/clickhouse/dashboards
