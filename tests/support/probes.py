"""A collector alone, and what it tells a probe."""

import subprocess
import urllib.error
from contextlib import contextmanager

from lab.process import LAGGARD, clean_environment, eventually, free_port
from laggard.runtime.client import Client, opener_for


def probe(url, query=""):
    """The status and the body. The status is 0 while nothing listens."""
    try:
        with opener_for(url).open(f"{url}/healthz{query}", timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return 0, ""


@contextmanager
def lone_collector(data, *flags):
    """Gives its client and its process, once it is ready."""
    client = Client(f"http://127.0.0.1:{(port := free_port())}")
    where = ["--data", data, "--port", str(port), "--grpc-port", str(free_port())]
    with subprocess.Popen([*LAGGARD, "collector", *where, *flags], env=clean_environment()) as process:
        try:
            eventually(lambda: probe(client.url)[0] == 200)
            yield client, process
        finally:
            process.kill()
