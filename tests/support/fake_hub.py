"""A model hub on loopback that counts its requests, and whose main branches move after each look-up."""

import hashlib
import json
import re
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api
from transformers import dynamic_module_utils
from transformers.utils import hub

_ROUTES = re.compile(
    r"/(api/models/)?(?P<name>\w+/\w+)(/(?P<kind>resolve|revision|tree)/(?P<at>\w+)(/(?P<file>.+))?)?"
)


class Hub(ThreadingHTTPServer):
    """`repositories` has each one's commits, as files by name. A file that is None is listed, but refused."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.look_ups, self.requests = repositories, Counter(), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit(self, name, at):
        """Its hash and its files."""
        commits = {_sha(f"{name}{n}".encode()): files for n, files in enumerate(self.repositories[name])}
        if at == "main":
            at = list(commits)[min(self.look_ups[name], len(commits) - 1)]
            self.look_ups[name] += 1
        return at, commits[at]

    def seen(self, name):
        """The requests about a repository, with no commit in them. "GET files" lists a commit's files."""
        about = (request for request in self.requests if f"/{name}/" in f"{request}/")
        about = (re.sub(r"/api/.*/(tree|revision)/\w{40}", "files", request) for request in about)
        return Counter(re.sub(rf"/{name}/resolve/\w{{40}}/", "", request) for request in about)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(f"{self.command} {path}")
        route = _ROUTES.fullmatch(path)
        if not route or (name := route["name"]) not in self.server.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.commit(name, route["at"] or "main")
        if route["kind"] == "tree":
            entries = [
                {"type": "file", "path": file, "size": len(files[file] or ""), "oid": ""} for file in files
            ]
            return self._answer(200, {}, json.dumps(entries).encode())
        if route["kind"] != "resolve":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._answer(200, {}, json.dumps(info).encode())
        if route["file"] not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if (content := files[route["file"]]) is None:
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_sha(content)}"'}, content)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _sha(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def machine(url, disk, offline=False):
    """The client asks only this hub, and keeps all its files on this disk."""
    disk.mkdir(exist_ok=True)
    settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(disk / "hub"), "HF_HUB_OFFLINE": offline}
    settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", url)
        patch.setattr(hub, "_hf_api", None)  # transformers' own client keeps the endpoint of its first use
        patch.setattr(tempfile, "tempdir", str(disk))
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(disk / "modules"))
        yield
