"""A Hugging Face Hub on loopback, which serves folders as models to the real client."""

import hashlib
import http.server
import json
import os
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from forerun import ForerunError
from forerun.loader import SavedCheckpoint

_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<verb>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


def downloaded(name, with_weights=True):
    """From the real Hub. The test is skipped if that fails."""
    try:
        checkpoint = SavedCheckpoint(name)
        if with_weights:
            checkpoint.has("model.norm.weight")
    except ForerunError as error:
        if os.environ.get("FORERUN_REQUIRE_MODELS"):
            raise
        pytest.skip(f"needs the real model: {error}")
    return name


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # (name, revision) -> (hash, folder)
        self.requests = []
        self.gguf = None  # what it says of any repository's GGUF files
        self.status = None  # of every answer, if set
        self.answers = threading.Event()  # while it is clear, a request is accepted and left waiting
        self.answers.set()

    def handle_error(self, *_):
        """A client that has given up waiting leaves a broken pipe."""

    def publish(self, name, folder, revision="main"):
        commit = _digest(f"{name} {revision} {len(self.commits)}".encode())
        self.commits[name, revision] = self.commits[name, commit] = commit, Path(folder)
        return name


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        hub.answers.wait()
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if hub.status or not asked:
            return self._send(hub.status or 404)
        if not any(name == asked["name"] for name, _ in hub.commits):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        commit, folder = hub.commits.get((asked["name"], unquote(asked["revision"] or "main")), (None, None))
        if commit is None:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files = {one.relative_to(folder).as_posix(): one.read_bytes() for one in folder.rglob("*") if one.is_file()}
        if asked["verb"] == "resolve":
            if (data := files.get(unquote(asked["file"]))) is None:
                return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return self._send(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}, data)
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()]
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        about = {"id": asked["name"], "sha": commit, "siblings": siblings, "gguf": hub.gguf}
        return self._send(200, {}, json.dumps(tree if asked["verb"] == "tree" else about).encode())

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, headers=None, data=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def running(cache):
    """The client asks this hub and no other, and keeps its downloads in `cache`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("NO_PROXY", "127.0.0.1")
        try:
            yield hub
        finally:
            hub.answers.set()
            hub.shutdown()
