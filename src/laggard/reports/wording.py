"""Words and cells that the text report, the page and alerts share. Standard library only, like the text report."""

from collections.abc import Callable, Sequence

from laggard.records.alerts import ENDINGS, subject_of
from laggard.records.answers.blame import Blame, NamedCulprit, Why
from laggard.records.answers.engines import Change
from laggard.records.answers.figures import LEVEL_NAMES, Figures, Level
from laggard.records.answers.files import FilesRead
from laggard.records.answers.health import Behind, Lacking
from laggard.records.answers.objectives import ReportedResult, Result
from laggard.records.answers.report import (
    CountedShape,
    Gpu,
    Incident,
    Reading,
    Report,
    Run,
    Tail,
    TailAnalysis,
    TailCause,
)
from laggard.records.verdicts import NEARLY_ALL_JUDGED, OWN_WORK, UNEXPLAINED
from laggard.runtime.units import duration, lasting, moment, number, several, time_of_day, time_span

SLOWEST_TOLD = 5  # The slowest requests that the HTML page explains.
RUN_HEADINGS = ("main cause", "done", "failed", "TTFT P50", "P99", "E2E P50", "P99 ms")
MAX_GPU_FIGURES = 4
MAX_FAILURES = 3
MIN_SHARE_TO_LIST = 0.02  # Of a tail.
SOLE_CULPRIT = 0.9  # Of a cause. With less, a culprit is named with its own share.
_TAILS = {
    "e2e": "slowest requests",
    "ttft": "requests with the slowest first token",
    "max_gap": "requests with the longest gaps",
}
LATENCY_NAMES = {"e2e": "a latency", "ttft": "a TTFT", "max_gap": "a longest gap"}
OVERLOAD = "more load than the engine can serve"
SILENT_S = 10
MAX_NAMED = 3


def page_title(kind: str, report: Report, scope: str) -> str:
    return " · ".join([f"Laggard {kind}", *report["models"][:3], *filter(None, [scope])])


def before_headline(report: Report) -> str:
    """The run that was chosen, and the headline's warning."""
    return (f"Run {report['run']}. " if report.get("run") else "") + (report["headline"]["warning"] or "")


def level_cell(figures: Figures, level: Level) -> str:
    return number(figures[level]) + ("*" if level in figures["too_few"] else " ")


def level_cells(figures: Figures) -> list[str]:
    """The count, each percentile and P99/P50."""
    cells, ratio = [level_cell(figures, level) for level in LEVEL_NAMES], figures["p99_over_p50"]
    return [f"{figures['count']:,}", *cells, "-" if ratio is None else f"{ratio:.1f}×" if ratio < 1000 else ">999×"]


def attributed_tail(report: TailAnalysis) -> Tail | None:
    """None unless enough of it has verdicts to name causes."""
    return report["tail"] if report["tail"] and report["tail"]["own_shares"] else None


def unjudged_sentence(tail: Tail, metric: str) -> str:
    """Empty if nearly all of that latency's tail has verdicts."""
    if until_ns := tail.get("until_ns"):
        return f"The newest requests have no verdict yet, so the causes are of those before {time_of_day(until_ns)}."
    judged = tail["judged"].get(metric)
    if not judged or judged["share"] >= NEARLY_ALL_JUDGED:
        return ""
    have = "has" if judged["unjudged"] == 1 else "have"
    so = "their causes are left out" if metric in tail["own_shares"] else "no cause is named for them"
    return f"{judged['unjudged']:,} of the {judged['requests']:,} {_TAILS[metric]} {have} no verdict, so {so}."


def is_sole(culprits: list[NamedCulprit], cause_share: float) -> bool:
    return len(culprits) == 1 and culprits[0]["share"] >= SOLE_CULPRIT * cause_share


def has_exact_shares(culprits: list[NamedCulprit]) -> bool:
    """A verdict names only its largest culprits, so a tenant's share is a lower bound.

    A request and the process that worked for it stand for the same time, so their shares do not add up either.
    """
    kinds = {each["kind"] for each in culprits}
    return "tenants" not in kinds and not {"requests", "processes"} <= kinds


def named_culprits(culprits: list[NamedCulprit], cause_share: float, styled: Callable[[str], str] = str) -> str:
    """`rank 1`, or `rank 0 for 29%, rank 1 for 23%`, which are shares of the same time as `cause_share` is."""
    names = culprit_list(culprits, cause_share, styled)
    return names if is_sole(culprits, cause_share) or has_exact_shares(culprits) else f"led by {names}"


def culprit_list(culprits: list[NamedCulprit], cause_share: float, styled: Callable[[str], str] = str) -> str:
    """As `named_culprits`, without its `led by`."""
    if is_sole(culprits, cause_share):
        return styled(culprits[0]["label"])
    if has_exact_shares(culprits):
        return ", ".join(f"{styled(each['label'])} for {each['share']:.0%}" for each in culprits)
    return "; ".join(styled(each["label"]) for each in culprits)


def who(blame: Blame, cause_share: float, styled: Callable[[str], str] = str) -> str:
    """Empty if nobody can be named. Labels are long, so of requests and tenants it gives only the first."""
    if blame["overload"]:
        return OVERLOAD
    culprits = blame["culprits"]
    if len(culprits) > 1 and culprits[0]["kind"] in ("requests", "tenants"):
        return f"led by {styled(culprits[0]['label'])}"
    return named_culprits(culprits, cause_share, styled)


def why_clause(why: Why, of_what: str = "") -> str:
    """It follows "they lost"."""
    said = " ".join(filter(None, [f"{why['share']:.0%}", of_what, f"to {why['title']}"]))
    said += " (inferred)" if why["basis"] == "inferred" else ""
    if behind := why["behind"]:
        inferred = " (inferred)" if behind["basis"] == "inferred" else ""
        return ": ".join(filter(None, [f"{said}; behind that was {behind['title']}{inferred}", behind["culprit"]]))
    named = who(why, why["share"])
    return f"{said}{', ' if named.startswith('led by') else ': '}{named}" if named else said


def missed_objectives(results: Sequence[ReportedResult]) -> list[ReportedResult]:
    """One whose alert still fires comes first, and then the one that is furthest over what it allows."""

    def rank(each: ReportedResult) -> tuple[bool, float]:
        is_firing = each["from_ns"] is not None and each["until_ns"] is None
        return not is_firing, -each["bad"] / max(each["total"], 1) / (1 - each["level"])

    return sorted((each for each in results if each["state"] in ("missed", "unfinished")), key=rank)


def things_counted(metric: str) -> str:
    return "gaps" if metric == "itl" else "requests"


def objective_name(result: Result) -> str:
    return f"{result['objective']} [{result['group'] or '(none)'}]" if result["by"] else result["objective"]


def incident_name(incident: Incident) -> str:
    return subject_of(incident["name"], incident["labels"])


def incident_ending(incident: Incident) -> str:
    if incident["resolved_ns"] is None:
        return "Still firing"
    return ENDINGS[incident["ending"]] if incident["ending"] else "Resolved"


def change_time(change: Change) -> str:
    return time_span(change["t_ns"], change["until_ns"]) if len(change["replicas"]) > 1 else moment(change["t_ns"])


def culprit_cell(cause: TailCause, metric: str) -> str:
    """For a table of one latency. A cause that costs next to nothing there shows its culprits in another."""
    if cause["shares"].get(metric, 0) < MIN_SHARE_TO_LIST:
        metric = cause["culprits_of"]
    if metric in cause["overload_in"]:
        return OVERLOAD
    return named_culprits(cause["culprits_by_latency"][metric], cause["shares"][metric])


def causes_of(report: TailAnalysis, metric: str) -> list[TailCause]:
    """The largest in that latency's tail first."""
    own = [cause for cause in report["causes"] if cause["shares"].get(metric, 0) >= MIN_SHARE_TO_LIST]
    return sorted(own, key=lambda cause: -cause["shares"][metric])


def straggler_sentences(report: Report) -> list[str]:
    replicas = {rank["replica"] for rank in report["ranks"]} | {each["replica"] for each in report["stragglers"]}
    sentences = []
    for each in report["stragglers"]:
        replica = f" of {each['replica']}" if len(replicas) > 1 else ""
        gpu = f" on {each['gpu'][:12]}" if each["gpu"] else ""
        why = f", behind it {each['why']}" if each["why"] else ""
        cost = f"cost requests {duration(each['lost_ms'])} in all, not only in the tail"
        sentences.append(f"Rank {each['rank']}{replica}{gpu} {cost} ({each['basis']}{why}).")
    return sentences


def counts_line(report: Report) -> str:
    if not (report["requests"] or report["failed"] or report["cancelled"]):
        return ""
    counts = [f"{report['requests']:,} completed"]
    counts += [f"{report[outcome]:,} {outcome}" for outcome in ("failed", "cancelled", "running")]
    if skipped := report.get("skipped"):
        counts.append(f"{skipped:,} rows skipped")
    first_ns, last_ns = report["first_ns"], report["last_ns"]
    when = f" · {time_span(first_ns, last_ns)}" if first_ns and last_ns else ""
    return ", ".join(counts) + when


def about_the_data(report: Report) -> list[str]:
    lines = [counts_line(report)]
    if reasons := [f"{count:,} {why[:40]}" for why, count in report["failures"].items() if why]:
        lines.append(f"Failures: {', '.join(reasons[:MAX_FAILURES])}.")
    if report["recording"]:
        lines.append(f"This is a recording, not live traffic: {report['recording']}")
    return list(filter(None, lines))


def file_lines(report: FilesRead) -> list[str]:
    """A few sentences on each file."""
    lines = []
    for file in report.get("files", ()):
        said = [f"{file['name']}: {file['kind']}, {several(file['rows'], 'row')}."]
        said += [
            f"Skipped {each['count']:,} (first at {each['first']}): {each['reason']}."
            for each in file["skipped"]["reasons"]
        ]
        lines.append(" ".join(said + file["notes"]))
    return [*lines, *report.get("notes", ())]


def run_title(place: int, run: Run) -> str:
    """It begins with what `--run` takes."""
    return run["name"] if run["name"][0].isdigit() else f"{place} {run['name']}"


def run_cells(run: Run) -> list[str]:
    figures = [run["latency_ms"].get(metric) for metric in ("ttft", "e2e")]
    cells = [number(each[level]) if each else "-" for each in figures for level in ("p50", "p99")]
    return [_main_cause(run), f"{run['requests']:,}", f"{run['failed']:,}", *cells]


def _main_cause(report: TailAnalysis) -> str:
    if not (tail := attributed_tail(report)):
        return "-"
    shares = {cause["cause"]: cause["share"] for cause in report["causes"]}
    shares[OWN_WORK] = tail["own_shares"]["e2e"]
    return max(shares, key=lambda name: shares[name] / (2 if name == UNEXPLAINED else 1))


def shapes_title(shapes: list[CountedShape]) -> str:
    by_payload = {"request_bytes" in shape for shape in shapes}
    return "By size" if len(by_payload) > 1 else "By payload size" if True in by_payload else "By prompt × output"


def telling_shapes(report: Report) -> list[CountedShape]:
    """The slowest first. Empty where no size is known."""
    sizes = ("prompt_tokens", "output_tokens", "request_bytes")
    shapes = report["shapes"] if any(shape.get(size) for shape in report["shapes"] for size in sizes) else []
    return sorted(shapes, key=lambda shape: -shape["latency_ms"]["e2e"]["p99"])


def gpu_table(gpus: list[Gpu]) -> tuple[list[list[str]], int]:
    """Headings and a row for each GPU, less the columns that none has; and how many columns are text."""
    text = {
        "rank": [",".join(map(str, gpu["ranks"])) for gpu in gpus],
        "throttling, errors": [
            ", ".join(gpu["trouble"]) or ("" if gpu["throttle_reasons"] is None else "none") for gpu in gpus
        ],
    }
    figures = {
        "median MHz": [f"{clock['p50']:,.0f}" if (clock := gpu["sm_clock_mhz"]) else "" for gpu in gpus],
        "SM MHz": [_range(gpu["sm_clock_mhz"]) for gpu in gpus],
        "°C": [_range(gpu["temperature_c"]) for gpu in gpus],
        "W": [_range(gpu["power_w"]) for gpu in gpus],
        "% busy": [_range(gpu["utilization_percent"]) for gpu in gpus],
    }
    figures = dict([(title, cells) for title, cells in figures.items() if any(cells)][:MAX_GPU_FIGURES])
    columns = [["GPUs", *map(gpu_name, gpus)]]
    columns += [[title, *(cell or "-" for cell in cells)] for title, cells in (text | figures).items() if any(cells)]
    return [list(row) for row in zip(*columns, strict=True)], 1 + sum(map(any, text.values()))


def gpu_name(gpu: Gpu) -> str:
    uuid = gpu["uuid"][:12] if gpu["uuid"].startswith("GPU-") else gpu["uuid"]
    return f"{uuid} {gpu['name']}".strip()


def _range(reading: Reading | None) -> str:
    return "–".join(dict.fromkeys(f"{reading[end]:,.0f}" for end in ("min", "max"))) if reading else ""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def lacking_sentences(found: Lacking) -> str:
    """Empty if nothing is known to be missing."""
    return " ".join(filter(None, (behind_sentence(found["behind"]), lost_sentence(found["dropped_requests"]))))


def behind_sentence(behind: Sequence[Behind]) -> str:
    return f"This is incomplete: {who_is_behind(behind)}." if behind else ""


def lost_sentence(requests: int | None) -> str:
    if not requests:
        return ""
    have = "is" if requests == 1 else "are"
    return f"{several(requests, 'request')} {have} missing because of dropped records, and may be the slowest."


def who_is_behind(behind: Sequence[Behind]) -> str:
    clauses = [_clause(source) for source in behind[:MAX_NAMED]]
    if more := len(behind[MAX_NAMED:]):
        clauses.append(f"{more:,} more {'is' if more == 1 else 'are'} behind")
    return ", and ".join(clauses)


def _clause(source: Behind) -> str:
    late = lasting(source["behind_s"] * 1e9)
    if source["source"] == "join":
        return f"the collector has yet to join some requests that ended up to {late} ago"
    if source["source"] == "spans":
        return f"the spans of the last {late} may not have arrived"
    if source["source"] == "proxy":
        return f"a proxy may still be forwarding answers that the engine finished up to {late} ago"
    on_host = f" on {source['host']}" if source["host"] and source["host"] != source["name"] else ""
    if source["replaced"]:
        return (
            f"an earlier agent {source['name']}{on_host} was killed {late} ago, and its data folder may hold requests"
        )
    if source["silent_s"] >= SILENT_S:
        return f"the agent {source['name']}{on_host} has sent nothing for {lasting(source['silent_s'] * 1e9)}"
    return f"the agent {source['name']}{on_host} is {late} behind"
