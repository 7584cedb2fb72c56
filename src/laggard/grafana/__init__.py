"""Generates the dashboards in `grafana/`."""
