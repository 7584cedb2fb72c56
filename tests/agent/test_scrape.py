import contextlib
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from lab.process import eventually, free_port
from laggard.agent.scrape import FROM_DCGM, MAX_BACK_OFF_S, MAX_PAGE_BYTES, Endpoint, Pace, Scraper
from laggard.errors import LaggardError
from laggard.records.rows import GpuSample, Records

OK = b"HTTP/1.0 200 OK\r\n\r\n"
ENGINE = OK + b"tgi_queue_size 2\n"


def dcgm(xid, temperature=50):
    lines = [f'DCGM_FI_DEV_GPU_TEMP{{UUID="{uuid}"}} {temperature}\n' for uuid in "ab"]
    return OK + "".join([*lines, f'DCGM_FI_DEV_XID_ERRORS{{UUID="a"}} {xid}\n']).encode()


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        answer = server.answers[min(len(server.asked), len(server.answers) - 1)]
        server.asked.append((self.path, self.headers["Authorization"]))
        with contextlib.suppress(OSError):
            self.wfile.write(answer)
            while server.trickle:
                self.wfile.write(b"#")
                time.sleep(0.02)


@pytest.fixture
def serve():
    """Starts a server that gives these raw answers in turn, and then repeats the last."""
    with contextlib.ExitStack() as stack:

        def start(*answers, trickle=False, tls=None):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Answer))
            server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
            server.answers, server.trickle, server.asked = answers, trickle, []
            server.address = f"127.0.0.1:{server.server_port}"
            server.url = f"{'https' if tls else 'http'}://{server.address}/metrics"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def scrape(urls, until, from_nvml=()):
    def replica_at(_address, among_several):
        return f"blue@{among_several}" if among_several else "blue"

    scraper, records = Scraper(urls, 100, replica_at, "here", time.time_ns), Records()
    scraper.start()
    try:
        eventually(lambda: scraper.drain_into(records, list(from_nvml)) or until(scraper, records))
    finally:
        scraper.stop()
    return scraper, records


def test_one_engine_has_the_replicas_name_whatever_else_is_scraped(serve):
    urls = [serve(ENGINE).url, serve(dcgm(0)).url, serve(OK, trickle=True).url]
    _, records = scrape(urls, lambda _, records: records.gpus and len(records.gauges) > 2)
    assert {(gauge.replica, gauge.waiting) for gauge in records.gauges} == {("blue", 2)}


def test_several_engines_are_told_apart(serve):
    one, two = serve(ENGINE), serve(ENGINE)
    names = {f"blue@{one.address}", f"blue@{two.address}/metrics", f"blue@{two.address}/metrics2"}
    scrape([one.url, two.url, two.url + "2"], lambda _, records: names <= {row.replica for row in records.gauges})


def test_dcgm_stands_in_for_nvml_without_repeats_or_old_xids(serve):
    server = serve(dcgm(13), dcgm(13), dcgm(79), dcgm(79, temperature=90))
    scraper, records = scrape([server.url], lambda _, records: len(records.gpus) >= 4)
    assert [(gpu.uuid, gpu.host, gpu.temperature_c) for gpu in records.gpus] == [
        (uuid, "here", degrees) for degrees in (50, 90) for uuid in "ab"
    ]
    assert [(event.uuid, event.kind, event.code) for event in records.gpu_events] == [("a", "xid", 79)]
    assert scraper.not_visible(["No GPU readings."]) == [FROM_DCGM]


def test_a_gpu_that_nvml_reads_is_left_to_it(serve):
    server = serve(dcgm(0), dcgm(79, temperature=90))
    scraper, records = scrape([server.url], lambda _, records: len(records.gpus) >= 2, [GpuSample(1, "a")])
    assert ({gpu.uuid for gpu in records.gpus}, records.gpu_events) == ({"b"}, [])
    assert scraper.not_visible(["GPU 1 is lost."]) == ["GPU 1 is lost.", FROM_DCGM]


def test_json_is_read_only_once(serve):
    draining, engine = serve(OK + b'[{"iterLatencyMS": 7}]'), serve(ENGINE)
    scraper, _ = scrape([draining.url, engine.url], lambda it, records: it.not_visible([]) and records.gauges[10:])
    assert len(draining.asked) == 1
    assert "give /prometheus/metrics" in scraper.not_visible([])[0]


def test_a_failure_is_said_without_the_login_until_it_is_over(serve):
    server = serve(b"HTTP/1.0 503 Busy\r\n\r\n")
    url = f"http://me:p%40ss@{server.address}/metrics?key=secret"

    def failed_and_recovered(scraper, records):
        said.update(scraper.not_visible([]))
        server.answers = [ENGINE] if said else server.answers
        return records.gauges and not scraper.not_visible([])

    said = set()
    scrape([url], failed_and_recovered)
    assert [line.partition(";")[0] for line in said] == [
        f"No metrics from {server.address}/metrics: it answers HTTP 503"
    ]
    assert server.asked[0] == ("/metrics?key=secret", "Basic bWU6cEBzcw==")


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"HTTP/1.0 302 Found\r\nLocation: /other\r\n\r\n", "redirects"),
        (b"HTTP/1.0 401 No\r\n\r\n", "give a login"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\ntgi_queue_size 1", "no whole HTTP answer"),
        (b"SSH-2.0\r\n", "no whole HTTP answer"),
        (OK + b"#" * (MAX_PAGE_BYTES + 1), "over 8 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_answer_is_refused(serve, answer, why):
    server = serve(answer)
    with pytest.raises(LaggardError, match=why):
        Endpoint(server.url).fetch()
    assert len(server.asked) == 1


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nEndless: ", ENGINE])
def test_an_answer_that_trickles_is_cut_off(serve, monkeypatch, start):
    monkeypatch.setattr("laggard.agent.scrape.DEADLINE_S", 0.15)
    with pytest.raises(LaggardError, match="no whole answer came in"):
        Endpoint(serve(start, trickle=True).url).fetch()


def test_tls_is_checked_and_no_proxy_is_used(serve, monkeypatch):
    authority, tls, proxy = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), serve(OK)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = serve(ENGINE, tls=tls)
    monkeypatch.setenv("https_proxy", f"http://{proxy.address}")
    with pytest.raises(LaggardError, match="CERTIFICATE_VERIFY_FAILED"):
        Endpoint(server.url).fetch()
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    monkeypatch.setattr("laggard.agent.scrape._tls", lambda: trusting)
    assert Endpoint(server.url).fetch() == "tgi_queue_size 2\n"


def test_a_closed_port_is_named():
    with pytest.raises(LaggardError, match="refused; check the host and port"):
        Endpoint(f"http://127.0.0.1:{free_port()}").fetch()


def test_failures_and_costly_pages_slow_the_pace_but_one_stall_does_not():
    pace = Pace(1)
    assert [pace.after_failure(0) for _ in range(5)] == [2, 4, 8, MAX_BACK_OFF_S, MAX_BACK_OFF_S]
    assert [pace.after_success(took_s) for took_s in (0.01, 0.9, 0.01, 0.2, 0.2, 0.2, 0.01)] == [1, 1, 1, 1, 1, 4, 1]
    assert pace.after_failure(0) == 2
