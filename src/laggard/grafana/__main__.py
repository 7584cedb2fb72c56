"""`python -m laggard.grafana DIR` writes the dashboards and their provisioning."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from laggard.errors import LaggardError
from laggard.grafana.files import generate
from laggard.runtime.config.loading import check_url
from laggard.runtime.config.settings import Settings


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
