"""Delivery, against receivers on loopback and on an injected clock."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from lab.process import eventually
from laggard.alerts.webhooks.outbox import GIVE_UP_NS, Queue, Webhooks
from laggard.alerts.webhooks.post import FORMATS, SLACK_SECTION_CHARS, Attempt, post
from laggard.records.alerts import Alert
from laggard.runtime.config.receivers import parse_receiver

S = 10**9
T0 = 1_800_000_000 * S
FIRING = Alert("Straggler", T0, "Rank 1 lags", labels={"label.zone": "b"}, cause="rank_straggler", culprit="rank 1")
RESOLVED = replace(FIRING, ends_ns=T0 + 60 * S)
KEY = bytes(32)


@contextmanager
def receiving(status=200, headers=()):
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append((self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", heard
        finally:
            server.shutdown()


def timeline(queue, seconds, start_ns=T0):
    for second in range(seconds):
        while queue.deliver_next(start_ns + second * S):
            pass


def scripted(url, folder, *answers):
    """A queue whose receiver gives these answers and then takes all, and (second, status) of each attempt."""
    tried, answers = [], list(answers)

    def answer(alert, now_ns):
        tried.append(((now_ns - T0) // S, "firing" if alert.ends_ns is None else "resolved"))
        return answers.pop(0) if answers else Attempt()

    return Queue(parse_receiver(url), folder, answer), tried


def test_the_sample_is_alertmanagers_format_and_verifies_with_the_standards_own_library(cli, tmp_path):
    with receiving() as (url, heard):
        done = cli("alert", "test", "--data", tmp_path, "--webhook", url.replace("//", "//me:hush@") + "/hush")
    [(_, headers, body)] = heard
    sent = Webhook((tmp_path / "webhook-secret").read_text().strip()).verify(body, headers)
    [alert] = sent["alerts"]
    assert (done.code, sent["version"], sent["status"], alert["endsAt"][:4]) == (0, "4", "firing", "0001")
    assert sent["notification_reason"] == "first notification"
    assert {"summary", "cause", "culprit", "advice", "range_url", "request_url"} <= alert["annotations"].keys()
    assert headers["Authorization"] == "Basic bWU6aHVzaA=="
    assert "hush" not in done.out + done.err
    assert (tmp_path / "webhook-secret").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("status", "again"), [(204, False), (302, False), (400, False), (410, False), (429, True), (503, True)]
)
def test_only_what_may_get_better_is_tried_again(status, again):
    with receiving(status, [("Retry-After", "7"), ("Location", "/elsewhere")]) as (url, heard):
        attempt = post(parse_receiver(url), FIRING, KEY, T0)
    assert (attempt, len(heard)) == (Attempt(f"HTTP {status}", again, 7) if status > 299 else Attempt(), 1)


def test_a_password_without_a_user_is_sent():
    with receiving() as (url, heard):
        post(parse_receiver(url.replace("//", "//:hush@")), FIRING, KEY, T0)
    assert heard[0][1]["Authorization"] == "Basic Omh1c2g="


def test_retries_back_off_keep_their_order_and_outlive_a_restart(tmp_path):
    busy = Attempt("HTTP 503", True)
    queue, tried = scripted("http://host/hush", tmp_path, busy, busy, Attempt("HTTP 429", True, 30))
    for alert in (FIRING, RESOLVED):
        queue.add(alert, T0)
    timeline(queue, 30)
    assert (tried, queue.waiting) == ([(0, "firing"), (1, "firing"), (3, "firing")], 2)
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.iterdir())
    queue, tried = scripted("http://host/hush", tmp_path)
    queue.add(FIRING, T0)
    timeline(queue, 200)
    assert (tried, queue.waiting) == ([(0, "firing"), (0, "resolved")], 0)


def test_a_message_is_given_up_after_a_day(tmp_path):
    queue, _ = scripted("http://host", tmp_path, Attempt("HTTP 500", True))
    queue.add(FIRING, T0 - GIVE_UP_NS)
    timeline(queue, 1)
    assert (queue.waiting, queue.last_error) == (0, "HTTP 500")


def test_alertmanager_hears_again_until_a_new_incident_replaces_the_old(tmp_path):
    queue, tried = scripted("alertmanager+http://host:9093", tmp_path)
    for alert, second, seconds in ((FIRING, 0, 130), (RESOLVED, 130, 70), (replace(FIRING, starts_ns=T0 + 1), 200, 70)):
        queue.add(alert, T0 + second * S)
        timeline(queue, seconds, T0 + second * S)
    assert [second for second, status in tried if status == "firing"] == [0, 60, 120, 200, 260]
    assert [second for second, status in tried if status == "resolved"] == [130, 190]
    [body] = FORMATS["alertmanager"].body(FIRING, T0)
    assert (body["labels"]["label_zone"], body["endsAt"]) == ("b", "2027-01-15T08:04:00.000Z")


def test_slack_gets_one_message_a_second_in_which_names_stay_text(tmp_path):
    queue, tried = scripted("https://hooks.slack.com/services/hush", tmp_path)
    for alert in (FIRING, RESOLVED):
        queue.add(alert, T0)
    timeline(queue, 3)
    assert tried == [(0, "firing"), (1, "resolved")]
    body = FORMATS["slack"].body(replace(FIRING, summary="<!channel> " * 999, range_url="http://d/?model=a>|b"), T0)
    assert "<!" not in json.dumps(body)
    assert max(len(block["text"]["text"]) for block in body["blocks"]) <= SLACK_SECTION_CHARS
    assert body["blocks"][-1]["text"]["text"] == "<http://d/?model=a%3E%7Cb|This time range>"


def test_an_alert_that_ends_without_recovering_says_so_in_every_format():
    closed = replace(RESOLVED, ending="no_data")
    assert FORMATS["webhook"].body(closed, T0)["commonAnnotations"]["ending"] == "no_data"
    assert FORMATS["alertmanager"].body(closed, T0)[0]["annotations"]["ending"] == "no_data"
    titles = [FORMATS["slack"].body(replace(closed, ending=ending), T0)["text"] for ending in ("no_data", "recovered")]
    assert titles == ["Closed: Rank 1 lags", "Resolved: Rank 1 lags"]


def test_a_receiver_that_never_answers_delays_no_other(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute, receiving() as (url, heard):
        receivers = [parse_receiver(f"http://127.0.0.1:{mute.getsockname()[1]}"), parse_receiver(url)]
        with Webhooks(receivers, tmp_path, KEY) as webhooks:
            for alert in (FIRING, RESOLVED):
                webhooks.send(alert)
            eventually(lambda: [each["waiting"] for each in webhooks.deliveries()] == [2, 0])
            assert [json.loads(body)["status"] for _, _, body in heard] == ["firing", "resolved"]
            mute.close()


@pytest.mark.parametrize(
    ("wrong", "example"),
    [('webhook = ["http://a",\n  "htps://b/hush"]', "https://example.com/hook"), ('slo = [\n"ttft p99 500"]', " < ")],
)
def test_a_wrong_url_or_objective_fails_at_start_with_its_line(cli, tmp_path, wrong, example):
    (config := tmp_path / "laggard.toml").write_text(f"port = 4400\n{wrong}\n")
    done = cli("collector", "--config", config)
    assert done.code == 2
    assert "line 3" in done.err
    assert example in done.err
    assert "hush" not in done.err
