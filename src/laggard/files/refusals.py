"""Kinds of file that are known and not read, each with the way in that does work."""

import re

from laggard.files.file import File
from laggard.files.json_values import holds_objects
from laggard.files.tables.columns import known_names
from laggard.files.tables.csv_table import csv_table

_TEXT_CHARS = 1 << 15
_PROXY = "time its requests with `laggard up --upstream URL`"
SEND_SPANS = "export the spans as OTLP JSON, or send them to the OTLP port of `laggard up`"
# By a pattern in the file's head.
_CERTAIN = {
    r"^# TYPE \S+ (counter|gauge|histogram|summary|untyped)\s*$": "a Prometheus scrape, which holds totals and no "
    "single request; give a load tool's result, or watch the endpoint with `laggard up --scrape URL`",
    r"\A\W*Method\W+Name\W+Error\W+Occurrences": "Locust's list of failures; give its NAME_stats.csv",
    r'\A\W*Label\W+Samples\W+Average\W+Min\b|\A\s*\{.*"pct1ResTime"': "JMeter's Summary Report or statistics.json, "
    "which names no percentile; give the .jtl that `jmeter -l` writes",
    r"^<testResults\b": "JMeter's XML; run it with -Jjmeter.save.saveservice.output_format=csv",
    r'\A\s*\[[\s\[]*\{(?=.*"traceId").*"(parentId|localEndpoint)"': f"an export of Zipkin; {SEND_SPANS}",
    r'\A\s*\{(?=.*"traceID").*"operationName"': f"an export of Jaeger; {SEND_SPANS}",
    r'\A\s*\{.*"traceEvents"\s*:': "a profiler's trace, which has no requests; start the engine with `laggard run`",
}
# These may also stand among the lines of a log that can be read.
_TEXT = {
    r"prompt eval time =|slot +\w+: id ": f"llama.cpp's log; {_PROXY}",
    r"^\[GIN\] |source=\w+\.go:\d": f"Ollama's log; give its responses as JSON Lines, or {_PROXY}",
    r"Avg prompt throughput|vLLM API server|(Prefill|Decode) batch[.,]|INFO [\d: -]+\[?\w+\.py:\d+\]": "an engine's "
    "log, which does not time single requests; start the engine with `laggard run`",
    r'\] "[A-Z]+ \S+ HTTP/[\d.]+" \d{3} ': f"an access log in plain text; have the server log JSON, or {_PROXY}",
    r"^Latency distribution:": "hey's printed summary; run it with -o csv",
    r"http_req_duration\.{3}": "k6's printed summary; run it with --out json=FILE",
    r"^Latencies +\[min, mean": "vegeta's printed report; give the output of `vegeta encode`",
    r"^Type +Name +# reqs": "Locust's printed statistics; run it with --csv NAME, and give NAME_stats.csv",
    r"^\| NVIDIA-SMI |^=+NVSMI LOG": "nvidia-smi's printed status; log it with --query-gpu=... --format=csv, or -q -x",
    r"^[\w-]+:\s*\n(\s*(- )?[\w-]+:( [^\n]*)?\n){3}": "YAML; give the same as JSON, such as guidellm's benchmarks.json",
}


def refuse_by_name(file: File) -> None:
    if said := _first_match(_CERTAIN, file.head, re.DOTALL):
        raise file.refusal(said)


def refuse_text(file: File) -> None:
    if (
        (said := _first_match(_TEXT, file.head[:_TEXT_CHARS], re.NOFLAG))
        and not holds_objects(file)
        and not file.options.columns
    ):
        table = csv_table(file, is_known := known_names(file))
        if table is None or sum(map(is_known, table.names)) < 2:
            raise file.refusal(said)


def _first_match(kinds: dict[str, str], head: str, flags: re.RegexFlag) -> str:
    return next((said for pattern, said in kinds.items() if re.search(pattern, head, flags | re.MULTILINE)), "")
