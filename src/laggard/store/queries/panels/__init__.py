"""The SQL of the Grafana panels."""
