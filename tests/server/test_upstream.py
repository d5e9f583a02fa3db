"""`--upstream`, against an imitation on loopback. `make test-ollama` has the real one."""

import http.server
import json
import socket
import threading
from contextlib import closing, contextmanager

import pytest

from forerun import LLM, ForerunError
from forerun.frontend.settings import ServerArgs
from forerun.server import limits
from forerun.server.upstream import ONLY_UPSTREAM, Upstream

from support.servers import CHAT, HELLO, in_thread

OWN = {"model": "tiny", "messages": HELLO, "max_tokens": 3}
THEIRS = ("Embed:latest", "tiny:latest")


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        server.asked.append((self.path, {name.lower(): value for name, value in self.headers.items()}, body))
        server.may_answer.wait()
        lists = {"/v1/models": ("data", "id"), "/api/tags": ("models", "name")}
        self.send_response(server.status if self.path != "/api/ps" else 404)
        for header in [
            ("Content-Type", "application/x-ndjson"),
            ("Transfer-Encoding", "chunked"),
            ("Set-Cookie", "a=b"),
        ]:
            self.send_header(*header)
        self.end_headers()
        self.close_connection = True
        if self.path in lists:
            self.chunk({lists[self.path][0]: [{lists[self.path][1]: name} for name in THEIRS]})
        else:
            self.chunk({"path": self.path})
            server.may_go_on.wait()
            if server.breaks_off:
                return
        self.wfile.write(b"0\r\n\r\n")

    do_POST = do_DELETE = do_GET  # noqa: N815

    def chunk(self, fields):
        line = json.dumps(fields).encode() + b"\n"
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def log_message(self, *_):
        pass


@pytest.fixture
def upstream():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.breaks_off, server.handle_error = [], 200, False, lambda *_: None
        server.may_answer, server.may_go_on = gates = threading.Event(), threading.Event()
        server.url = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        [gate.set() for gate in gates]
        yield server
        [gate.set() for gate in gates]
        server.shutdown()


@pytest.fixture(scope="module")
def llm(target):
    return LLM(target)


def test_what_we_do_not_serve_is_passed_on_without_our_key(llm, upstream):
    with in_thread(llm, key="secret", upstream=upstream.url) as server:
        for method, path in ONLY_UPSTREAM:
            answer = server.ask(f"{path}?key=secret", {"a": 1}, {"x-api-key": "secret", "Cookie": "secret"}, method)
            assert (json.loads(answer.text), answer.getheader("Set-Cookie")) == ({"path": path}, None)
            assert upstream.asked[-1][2] == b'{"a": 1}'
        for path in (CHAT, "/api/chat", "/v1/messages", "/api/show"):
            assert json.loads(server.ask(path, {"model": "embed", "unknown": 1}).text) == {"path": path}
        assert "secret" not in repr(upstream.asked)
        assert server.ask(CHAT, OWN).json["usage"]["completion_tokens"] == 3
        assert server.ask(CHAT, OWN | {"model": "neither"}).status == 404
        assert server.ask("/api/embed", {}, {"Authorization": "Bearer wrong"}).status == 401
        assert [one.id for one in server.client.models.list()] == ["tiny", "Embed:latest"]
        assert [one["name"] for one in server.ask("/api/tags").json["models"]] == ["tiny", "Embed:latest"]
        assert list(server.ask("/api/ps").json) == ["models"]


def test_it_gets_a_key_of_its_own(llm, upstream):
    with in_thread(llm, key="secret", upstream=f"http://{upstream.url}/v1/", upstream_key="theirs") as server:
        server.ask("/v1/embeddings", {})
        assert (upstream.asked[0][0], upstream.asked[0][1]["authorization"]) == ("/v1/embeddings", "Bearer theirs")


@pytest.mark.parametrize("breaks_off", [True, False])
def test_a_stream_stays_a_stream(llm, upstream, breaks_off):
    upstream.may_go_on.clear()
    upstream.breaks_off = breaks_off
    with in_thread(llm, upstream=upstream.url) as server, closing(server.send("/api/pull", {})) as connection:
        response = connection.getresponse()
        assert json.loads(response.readline()) == {"path": "/api/pull"}
        upstream.may_go_on.set()
        assert (b"broke off its answer" in response.read()) == breaks_off


@contextmanager
def failing(llm, upstream, fault, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        made, start = [], Upstream.__init__
        monkeypatch.setattr(Upstream, "__init__", lambda self, *given: start(self, *given) or made.append(self))
        if fault == "slow":
            upstream.may_answer.clear()
            monkeypatch.setattr(limits, "UPSTREAM_LISTING_SECONDS", 0.1)
            monkeypatch.setattr(limits, "UPSTREAM_SILENT_SECONDS", 0.1)
        upstream.status = fault if isinstance(fault, int) else 200
        url = f"127.0.0.1:{closed.getsockname()[1]}" if fault == "down" else upstream.url
        with in_thread(llm, key="secret", upstream=url) as server:
            made[0].url = server.url if fault == "itself" else made[0].url
            yield server


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("down", 502, "cannot be reached"),
        ("slow", 504, "gave no answer for 0.1 seconds"),
        ("itself", 508, "leads back to this server"),
        (401, 502, "set FORERUN_UPSTREAM_KEY"),
        (302, 502, "redirects"),
    ],
)
def test_a_failure_is_named_and_our_own_model_goes_on(llm, upstream, monkeypatch, notices, fault, status, cause):
    with failing(llm, upstream, fault, monkeypatch) as server:
        for answer in (server.ask("/api/embed", {}), server.ask(CHAT, OWN | {"model": "embed"})):
            assert (answer.status, cause in answer.text) == (status, True)
        listed = server.ask("/api/tags").json
        assert ([one["name"] for one in listed["models"]], cause in listed["upstream_error"]) == (["tiny"], True)
        assert server.ask(CHAT, OWN).status == 200
        assert sum(cause in one for one in notices) == 1


def test_without_one_those_routes_say_what_to_do(server):
    for method, path in ONLY_UPSTREAM:
        answer = server.ask(path, {}, method=method)
        assert (answer.status, "--upstream URL" in answer.text) == (501, True)


@pytest.mark.parametrize("url", ["", "ftp://a", "http://key@a", "a:port", "http://a?b", "http://[", 5])
def test_a_bad_address_is_refused(url):
    with pytest.raises(ForerunError, match="upstream must be"):
        ServerArgs(upstream=url)
