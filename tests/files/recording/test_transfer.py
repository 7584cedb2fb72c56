import numpy as np

from laggard.records.rows import Records, Verdict
from laggard.runtime import codec
from laggard.runtime.client import Client


def test_export_passes_over_fields_that_only_a_newer_collector_knows(cli, tmp_path, monkeypatch):
    row = {"id": "r", "start_ns": 10**18, "end_ns": 10**18 + 5 * 10**6, "new_field": 1}

    def get(_, question, table=None, **span):
        if question == "health":
            return {"tables": {"requests": {"last_ns": row["end_ns"]}}}
        if question == "completeness":
            return {"now_ns": row["end_ns"], "agents_heard": 1, "behind": [], "dropped_requests": 0}
        return {"rows": [row] if table == "requests" else [], "next_ns": None}

    monkeypatch.setattr(Client, "get", get)
    assert cli("export", tmp_path / "out", "--start", "2000-01-01T00:00:00Z").code == 0
    assert cli("report", tmp_path / "out", "--json").json()["latency_ms"]["e2e"]["max"] == 5


def test_a_verdict_with_numpys_numbers_can_be_sent():
    verdict = Verdict("r", 5, 1, latency_ms=np.float64(2.5), own_ms=2.5)
    batch = codec.unpack(codec.pack(codec.Batch("import", 0, Records(verdicts=[verdict]))))
    assert batch.records.verdicts == [verdict]
