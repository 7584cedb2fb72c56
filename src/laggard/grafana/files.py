"""Every generated file: for each data source, its dashboards and what provisions them."""

import json

from laggard.grafana.dashboard import NAMES, dashboard_json, provisioned_uid
from laggard.grafana.pages import PAGES
from laggard.grafana.panel import MIN_INTERVAL, PLUGINS, Source
from laggard.runtime.config.settings import Settings
from laggard.store.database import DEFAULT_DATABASE

_PROVIDER = """\
apiVersion: 1
providers:
  - name: laggard-{source}
    folder: Laggard
    type: file
    options:
      path: /etc/grafana/laggard/{source}/dashboards
"""
_DATASOURCE = """\
# Grafana fills in the variables from its environment.
apiVersion: 1
datasources:
  - name: Laggard {name}
    uid: {uid}
    type: {plugin}
    access: proxy
"""
_CONNECTIONS: dict[Source, str] = {
    "clickhouse": f"""\
    jsonData:
      host: $CLICKHOUSE_HOST
      port: 8123
      protocol: http
      username: grafana
      defaultDatabase: {DEFAULT_DATABASE}
    secureJsonData:
      password: $CLICKHOUSE_PASSWORD
""",
    "prometheus": f"""\
    url: $PROMETHEUS_URL
    jsonData:
      timeInterval: {MIN_INTERVAL}
""",
}
_SCRAPE = f"""\
scrape_configs:
  - job_name: laggard
    scrape_interval: {MIN_INTERVAL}
    static_configs:
      - targets: ["{Settings.host}:{Settings.port}"]
"""
_READER = f"""\
-- Grafana runs whatever SQL a viewer sends, so its user may only read. Its client sets max_execution_time.
CREATE USER grafana IDENTIFIED BY 'choose a password'
SETTINGS readonly = 1, max_execution_time CHANGEABLE_IN_READONLY;
GRANT SELECT ON {DEFAULT_DATABASE}.* TO grafana;
"""


def generate(dashboard_url: str) -> dict[str, str]:
    """Each file's text, by its path."""
    files = {"prometheus/prometheus.yml": _SCRAPE, "clickhouse/reader.sql": _READER}
    for source, plugin in PLUGINS.items():
        head = _DATASOURCE.format(name=NAMES[source], uid=provisioned_uid(source), plugin=plugin)
        files[f"{source}/provisioning/datasources/laggard-{source}.yaml"] = head + _CONNECTIONS[source]
        files[f"{source}/provisioning/dashboards/laggard-{source}.yaml"] = _PROVIDER.format(source=source)
        for page in PAGES:
            text = json.dumps(dashboard_json(page, source, dashboard_url), indent=1, ensure_ascii=False)
            files[f"{source}/dashboards/{page.name}.json"] = text + "\n"
    return files
