"""Who reports, what was dropped, and what cannot be seen?"""

from laggard.dashboard import page, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.records.answers.files import FileRead, FilesRead
from laggard.records.answers.health import Health, HeardAgent, HeardProcess, Visibility
from laggard.records.colours import GREEN, ORANGE
from laggard.records.times import SECOND
from laggard.runtime.units import lasting, several

FRESH_S = 60
MAX_NAMED = 5
_HELD = {"steps": "step", "gpus": "GPU reading", "flows": "application request"}
SOURCES = {  # Its title, what it gives, and how to turn it on.
    "recorder": ("Recorder", "Steps and ranks: measured causes", "Start the engine with `laggard run -- CMD`"),
    "proxy": ("Proxy", "Times as the client sees them", "Call the engine through `laggard up --upstream URL`"),
    "spans": ("Engine's spans", "Queue and prefill, without the recorder", "Give vLLM --otlp-traces-endpoint"),
    "app": ("Application's spans", "Time by product phase", "Point `OTEL_EXPORTER_OTLP_ENDPOINT` at the collector"),
    "scrapes": ("Scrapes", "The waiting queue and KV cache", "Give the agent `--scrape URL`"),
    "gpus": ("GPUs", "Clocks, heat, power and throttling", "Run the agent on the GPUs' host; see `laggard doctor`"),
    "client": ("Client's files", "A load tool's or a gateway's times", "Run `laggard import FILE`"),
}


def draw() -> None:
    health: Health = page.ask("health")
    if files := state.opened_files():
        _files(files.read, health)
    else:
        _verdict(health)
        rows = [_source_row(name, health["sources"][name]["age_s"]) for name in SOURCES]
        tables.table(rows, "sources", text_columns=5)
    page.lines([each["sentence"] for each in health["dropped"]], "Dropped")
    visibility: Visibility = page.ask("visibility")
    page.lines(visibility["not_visible"], "What they lack" if files else "Not visible")
    if parts := [*map(_agent_row, health["agents"]), *map(_process_row, health["processes"])]:
        page.section("Agents and processes", "heard in this range")
        tables.table(parts, "parts", text_columns=3, height=300)
    page.section(*(("What they hold", "") if files else ("Store", health["store"])))
    zone = state.zone()
    rows = [
        {
            "Table": name,
            "Rows": table["rows"],
            "From": tables.moment_cell(table["first_ns"], zone),
            "To": tables.moment_cell(table["last_ns"], zone),
        }
        for name, table in health["tables"].items()
        if table["first_ns"] is not None and table["last_ns"] is not None
    ]
    tables.table(rows, "store")


def _files(read: FilesRead, health: Health) -> None:
    """Nothing reports to a dashboard on files, so it says what was read of them."""
    held = [several(health["tables"]["requests"]["rows"], "request")]
    held += [several(rows, thing) for table, thing in _HELD.items() if (rows := health["tables"][table]["rows"])]
    skipped = f"Skipped: {several(read['skipped'], 'row')}." if read["skipped"] else "No row was skipped."
    page.finding(f"Read: {', '.join(held)}. {skipped}", ORANGE if read["skipped"] or health["dropped"] else GREEN)
    tables.table(list(map(_file_row, read["files"])), "files", text_columns=2)
    reasons = [
        f"{file['name']}: {several(each['count'], 'row')}, first at {each['first']}: {each['reason']}."
        for file in read["files"]
        for each in file["skipped"]["reasons"]
    ]
    page.lines(reasons, "Skipped")
    notes = [f"{file['name']}: {note}" for file in read["files"] for note in file["notes"]]
    page.lines(notes + read["notes"], "How they were read")


def _file_row(file: FileRead) -> dict[str, Value]:
    return {"File": file["name"], "Kind": file["kind"], "Rows read": file["rows"], "Skipped": file["skipped"]["count"]}


def _verdict(health: Health) -> None:
    ages_s = {name: age_s for name in SOURCES if (age_s := health["sources"][name]["age_s"]) is not None}
    fresh = [SOURCES[name][0] for name, age_s in ages_s.items() if age_s < FRESH_S]
    if fresh:
        said = f"Reporting now: {', '.join(fresh)}."
    elif ages_s:
        said = f"No source has reported for {lasting(max(0, min(ages_s.values())) * SECOND)}."
    else:
        said = "No source has reported yet. Turn one on as the table says."
    if health["behind"]:
        said += f" Behind: {', '.join(each['name'] or each['source'] for each in health['behind'][:MAX_NAMED])}."
    dropped = sum(each["count"] for each in health["dropped"])
    said += f" {dropped:,} records were dropped in this range." if dropped else " No drops were reported in this range."
    page.finding(said, GREEN if fresh and not dropped and not health["behind"] else ORANGE)


def _ago(age_s: float | None) -> Value:
    return None if age_s is None else Cell(f"{lasting(max(0, age_s) * SECOND)} ago", fields={"s ago": round(age_s)})


def _source_row(name: str, age_s: float | None) -> dict[str, Value]:
    title, gives, how = SOURCES[name]
    return {
        "Source": title,
        "State": "○ not heard" if age_s is None else "● reporting" if age_s < FRESH_S else "◐ quiet",
        "Last heard": _ago(age_s),
        "Gives": gives,
        "To turn it on": Cell(how, prose=True) if age_s is None else None,
    }


def _agent_row(agent: HeardAgent) -> dict[str, Value]:
    recording = f"recording {'on' if agent['recording_on'] else 'off'}"
    about = f"{'stopped' if agent['stopping'] else recording}, {agent['spool_bytes']:,} bytes in its spool"
    return {"Replica": agent["agent"], "Part": "agent", "About": about, "Last heard": _ago(agent["age_s"])}


def _process_row(process: HeardProcess) -> dict[str, Value]:
    about = " ".join(filter(None, (process[key] for key in ("engine", "version", "model", "device", "gpu"))))
    heard = _ago(process["age_s"])
    return {"Replica": process["replica"], "Part": process["process"], "About": about, "Last heard": heard}


page.show("Health", draw, filters=())
