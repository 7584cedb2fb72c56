import json

from laggard.cli.demo.player import RECORDING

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
        assert unknown.code == 2
        assert "no request has" in unknown.err
        assert lines(cli("explain", source, "--end", "2001-01-01T00:00:00Z", "--json")) == []


def test_only_narrows_files_and_collectors_alike(up, cli):
    everything = lines(cli("explain", RECORDING, "--all", "--json"))
    tenant = everything[0]["tenant"]
    own = [verdict for verdict in everything if verdict["tenant"] == tenant]
    completed = sum(verdict["outcome"] == "completed" for verdict in own)
    assert 0 < completed < len(everything) / 2
    cli("import", RECORDING, "--collector", up.url)
    for source in (RECORDING, up.url):
        only = (source, *EVER, "--only", f"tenant={tenant}")
        assert lines(cli("explain", *only, "--all", "--json")) == own
        assert lines(cli("report", *only, "--json"))[0]["requests"] == completed
        assert f"Only tenant={tenant}:" in cli("report", *only).out
        assert lines(cli("report", source, *EVER, "--only", "tenant=nobody", "--json"))[0]["requests"] == 0


def test_a_wrong_filter_and_an_id_in_place_of_a_file_say_what_to_write(cli):
    for terms in (["tenant"], ["colour=red"], ["tenant=a", "--only", "tenant=b"]):
        wrong = cli("report", RECORDING, "--only", *terms)
        assert wrong.code == 2
        assert "give a value, once, to one of" in wrong.err
    assert "leave --only out" in cli("explain", RECORDING, "--id", "a", "--only", "tenant=a").err
    assert "values given to --only" in cli("explain", RECORDING, "--only", "tenant=nobody").err
    assert "write --id cmpl-f0220ca12dda" in cli("explain", "cmpl-f0220ca12dda").err


def test_a_filtered_page_says_so(cli, tmp_path):
    cli("report", RECORDING, "--only", "tenant=<b>", "--html", tmp_path / "page.html")
    assert "Only tenant=&lt;b&gt;" in (tmp_path / "page.html").read_text()
