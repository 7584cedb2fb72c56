import json

from laggard.demo.player import RECORDING

EVER = ("--start", "2020-01-01T00:00:00Z")


def lines(done):
    assert done.code == 0
    return [json.loads(line) for line in done.out.splitlines()]


def test_files_and_collectors_answer_alike(up, cli):
    everything = lines(cli("explain", RECORDING, "--all", "--json"))
    slowest = sorted(everything, key=lambda verdict: -verdict["latency_ms"])[:3]
    assert lines(cli("explain", RECORDING, "--slowest", 3, "--json")) == slowest
    assert lines(cli("explain", RECORDING, "--id", slowest[1]["id"], "--json")) == slowest[1:2]

    cli("import", RECORDING, "--collector", up.url)
    assert lines(cli("explain", up.url, *EVER, "--all", "--json")) == everything
    assert lines(cli("explain", up.url, *EVER, "--slowest", 3, "--json")) == slowest
    assert lines(cli("explain", up.url, "--id", slowest[1]["id"], "--json")) == slowest[1:2]
    assert "of which its own work needed" in cli("explain", up.url, *EVER).out

    for source in (RECORDING, up.url):
        unknown = cli("explain", source, "--id", "nobody")
        assert (unknown.code, "no request has" in unknown.err) == (2, True)
        assert lines(cli("explain", source, "--end", "2001-01-01T00:00:00Z", "--json")) == []
