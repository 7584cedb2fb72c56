"""`python -m laggard.grafana DIR` writes, for each data source, its dashboards and what provisions them."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from laggard.errors import LaggardError
from laggard.grafana.dashboard import MIN_INTERVAL, NAMES, PLUGINS, UIDS, Source, dashboard_json
from laggard.grafana.pages import PAGES
from laggard.runtime.config.loading import check_url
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
        head = _DATASOURCE.format(name=NAMES[source], uid=UIDS[source], plugin=plugin)
        files[f"{source}/provisioning/datasources/laggard-{source}.yaml"] = head + _CONNECTIONS[source]
        files[f"{source}/provisioning/dashboards/laggard-{source}.yaml"] = _PROVIDER.format(source=source)
        for page in PAGES:
            text = json.dumps(dashboard_json(page, source, dashboard_url), indent=1, ensure_ascii=False)
            files[f"{source}/dashboards/{page.name}.json"] = text + "\n"
    return files


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m laggard.grafana", description="Writes the Grafana dashboards.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="files of the same names there are replaced")
    parser.add_argument(
        "--dashboard-url",
        default=Settings().public_dashboard_url,
        metavar="URL",
        help="Laggard's dashboard as Grafana's readers reach it (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    try:
        check_url(args.dashboard_url, "--dashboard-url")
        files = generate(args.dashboard_url)
        for name, text in files.items():
            (args.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (args.folder / name).write_text(text, encoding="utf-8", newline="\n")
    except LaggardError as error:
        parser.exit(2, f"laggard: {error}\n")
    except OSError as error:
        parser.exit(2, f"laggard: {error.filename}: {error.strerror}; give a folder that can be written\n")
    print(f"Wrote {len(files)} files in {args.folder}.")


if __name__ == "__main__":
    main()
