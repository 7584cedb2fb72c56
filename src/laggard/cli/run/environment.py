"""Who gets which of the settings that `laggard run` was given, and which of them go unused."""

import json
import os

from laggard.records import wire
from laggard.runtime.config.settings import FIELDS, VARIABLE_PREFIX, Settings

_OF_THE_RECORDER = (
    *(wire.SOCKET_ENV, wire.REPLICA_ENV, wire.LABELS_ENV),
    *(wire.TENANT_HEADER_ENV, wire.SAMPLE_COLLECTIVES_ENV),
)
_OF_THE_AGENT = ("scrape", "scrape_hz", "gpu_hz", "own_gpus", "host_hz", "trace_sample", "trace_kb_per_s", "spool_mb")
_OF_THE_COLLECTOR = (
    *("slo", "webhook", "webhook_secret", "flow"),
    *("clickhouse", "cluster", "judges", "retention", "store_gb", "store_memory_mb"),
)
_OF_ITS_CALLERS = (
    *("collector", "dashboard_url", "write_token", "read_token", "write_token_file", "read_token_file"),
    *("tls_cert", "tls_key", "tls_ca"),
)


def plain_environment() -> dict[str, str]:
    """For the engine. Laggard's other settings hold tokens and passwords, and an engine may log its environment."""
    kept = (name for name in os.environ if name in _OF_THE_RECORDER or not name.startswith(VARIABLE_PREFIX))
    return {name: os.environ[name] for name in kept}


def recording_environment(settings: Settings, recorder_folder: str, run_id: str) -> dict[str, str]:
    environment = plain_environment()
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [recorder_folder, environment.get("PYTHONPATH")]))
    environment[wire.SOCKET_ENV] = str(settings.socket_path)
    environment[wire.RUN_ENV] = run_id
    environment[wire.REPLICA_ENV] = settings.replica
    environment[wire.LABELS_ENV] = json.dumps(settings.labels)
    environment[wire.TENANT_HEADER_ENV] = settings.tenant_header
    environment[wire.SAMPLE_COLLECTIVES_ENV] = str(int(settings.sample_collectives))
    if "VLLM_PLUGINS" in environment:  # When set, vLLM loads only the plugins named there.
        environment["VLLM_PLUGINS"] += ",laggard"
    return environment


def unused_settings(settings: Settings, has_agent: bool) -> list[str]:
    """The names of those that were given for a part which this `run` does not start."""
    unused: tuple[str, ...] = (*_OF_THE_AGENT, *_OF_THE_COLLECTOR, *_OF_ITS_CALLERS)
    if has_agent:
        unused = _OF_THE_COLLECTOR if settings.collector else ()
    defaults = Settings()
    return [name for name in FIELDS if name in unused and getattr(settings, name) != getattr(defaults, name)]
