"""A hub on this machine, with as much of the API as a download needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub:
    """`failing` gives the status for a file's name. `requests` holds every method and path that was asked for."""

    def __init__(self):
        self.commits, self.branches, self.gated, self.failing, self.requests = {}, {}, set(), {}, []

    def upload(self, name, folder, branch="main"):
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        commit = _sha(f"{name} {len(self.commits)}".encode())
        self.commits[name, commit], self.branches[name, branch] = files, commit
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        name, kind, revision, file = map(unquote, _ROUTE.fullmatch(urlsplit(path).path).groups(""))
        if all(name != known for known, _ in self.commits):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches.get((name, revision or "main"), revision)
        if (files := self.commits.get((name, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind == "tree":
            rows = [{"type": "file", "path": p, "size": len(c), "oid": _sha(c)} for p, c in files.items()]
            return 200, {}, json.dumps([row for row in rows if row["path"].startswith(file)]).encode()
        if kind != "resolve":
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return 200, {}, json.dumps(about).encode()
        if name in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file in self.failing:
            return self.failing[file], {}, b""
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_sha(files[file])}"'}, files[file]


def _sha(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(monkeypatch, cache):
    from huggingface_hub import constants

    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append(f"{self.command} {self.path}")
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in (
            settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        ).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It keeps its address.
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
