# Grafana fills in the variables from its environment.
apiVersion: 1
datasources:
  - name: Laggard Prometheus
    uid: laggard-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      timeInterval: 15s
