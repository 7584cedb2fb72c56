# Grafana fills in the variables from its environment.
apiVersion: 1
datasources:
  - name: Laggard ClickHouse
    uid: laggard-clickhouse
    type: grafana-clickhouse-datasource
    access: proxy
    jsonData:
      host: $CLICKHOUSE_HOST
      port: 8123
      protocol: http
      username: grafana
      defaultDatabase: laggard
    secureJsonData:
      password: $CLICKHOUSE_PASSWORD
