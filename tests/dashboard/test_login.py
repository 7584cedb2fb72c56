import http.client
import subprocess
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from lab.process import LAGGARD, clean_environment, free_port
from laggard.dashboard.gate import FREE_GUESSES, GUESS_EVERY_S, MAX_GUESSERS, Guesses
from tests.support.credentials import READ, Credentials

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
PATHS = ("/", "/slow", "/media/a.csv", "/_stcore/metrics", "/_stcore/host-config", "/static/", "/healthz/../slow")


@contextmanager
def dashboard(credentials, *arguments):
    port = free_port()
    command = [*LAGGARD, "dashboard", "--dashboard-port", str(port), *arguments]
    command += credentials.flags("read_token_file", "tls_cert", "tls_key")

    def ask(method, path, body=None, headers=()):
        with closing(
            http.client.HTTPSConnection("127.0.0.1", port, timeout=30, context=credentials.trusting())
        ) as call:
            call.request(method, path, body, dict(headers))
            response = call.getresponse()
            return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())

    def stream(**headers):
        url = f"wss://127.0.0.1:{port}/_stcore/stream"
        return connect(url, ssl=credentials.trusting(), additional_headers=headers, proxy=None)

    with subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "listening" in process.stderr.readline()
            yield SimpleNamespace(url=f"https://127.0.0.1:{port}", ask=ask, stream=stream)
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait(30)) == ("", 0)


def test_nothing_is_served_before_the_login_or_after_its_token_is_withdrawn(tmp_path):
    credentials = Credentials(tmp_path)
    with dashboard(credentials, f"http://127.0.0.1:{free_port()}") as site:

        def log_in(password, path="/"):
            return site.ask("POST", path, urlencode({"password": password}), FORM)

        def refuses(**headers):
            with pytest.raises(InvalidStatus, match="403"):
                site.stream(**headers).close()

        assert [site.ask("GET", path).text for path in ("/healthz", "/_stcore/health")] == ["ok", "ok"]
        assert {site.ask(method, path).status for path in PATHS for method in ("GET", "PUT", "POST")} == {401}
        refuses()

        entered = log_in(READ, "/a//other.example?id=a%26b")
        cookie, *attributes = entered.headers["Set-Cookie"].split("; ")
        assert entered.headers["Location"] == "./other.example?id=a%26b"
        assert {"HttpOnly", "Secure", "SameSite=lax"} < set(attributes)
        assert READ not in cookie
        assert site.ask("GET", "/", headers={"Cookie": cookie}).status == 200
        assert site.ask("GET", "/", headers={"Cookie": cookie.replace("reader", "writer")}).status == 401
        assert site.ask("GET", "/", headers={"Cookie": cookie, "Host": "other.example"}).status == 403
        refuses(Cookie=cookie, Origin="https://127.0.0.1:1")

        with site.stream(Cookie=cookie, Origin=site.url) as stream:
            credentials.read.write_text(f"next\n{READ}")
            assert site.ask("GET", "/", headers={"Cookie": cookie}).status == 200
            credentials.read.write_text("next")
            stream.send(b"")
            with pytest.raises(ConnectionClosed, match="1008"):
                stream.recv(30)
        assert site.ask("GET", "/", headers={"Cookie": cookie}).status == 401

        statuses = [log_in(READ).status for _ in range(FREE_GUESSES + 5)]
        assert statuses[:FREE_GUESSES] == [401] * FREE_GUESSES
        assert 429 in statuses


def test_wrong_guesses_slow_only_their_own_address():
    now = [0.0]
    guesses = Guesses(lambda: now[0])
    for _ in range(FREE_GUESSES):
        assert guesses.wait_s("a") == 0
        guesses.count_wrong("a")
    for _ in range(3):
        assert (guesses.wait_s("a"), guesses.wait_s("b")) == (GUESS_EVERY_S, 0)
        now[0] += GUESS_EVERY_S
        assert guesses.wait_s("a") == 0
        guesses.count_wrong("a")
    for address in range(MAX_GUESSERS):
        guesses.count_wrong(str(address))
    assert guesses.wait_s("a") == 0


def test_a_link_lands_on_its_page_after_the_login_and_on_the_form_once_that_ends(browser, site, tmp_path):
    with (
        dashboard(credentials := Credentials(tmp_path), site.url, "--host", "0.0.0.0") as gated,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        page, link = context.new_page(), f"{gated.url}/slow?live=0&id=victim"
        page.set_default_timeout(60_000)
        page.goto(link)
        for password in ("wrong", READ):
            page.get_by_label("Read token").fill(password)
            page.get_by_role("button", name="Log in").click()
            page.get_by_text("victim" if password == READ else "not the read token").first.wait_for()
        page.reload()
        page.get_by_text("Its own work needed").first.wait_for()
        assert page.url == link
        assert READ not in page.content()
        page.goto(f"{gated.url}/?tz=posixrules")  # A file beside the zones.
        page.get_by_text("is not a time zone").wait_for()

        credentials.read.write_text("next")
        page.get_by_role("link", name="Health").click()
        page.get_by_label("Read token").fill("next")
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("link", name="Overview", exact=True).wait_for()
        assert "/health" in page.url
