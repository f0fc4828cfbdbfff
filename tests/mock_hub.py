"""A Hugging Face Hub on the loopback interface that serves file downloads, and its pytest fixture."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest


class MockHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), DownloadHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.environment = dict(  # for subprocesses
            HF_ENDPOINT=self.endpoint,
            HF_HOME=str(home),
            HF_HUB_CACHE=str(home / "hub"),
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_ETAG_TIMEOUT="100",
            HF_HUB_OFFLINE="0",
        )
        self.repositories = {}  # by name: the commit hash and the files of each revision
        self.requests = []  # method, revision and filename

    def push(self, repository, directory, branch="main"):
        """Commit the files of `directory`, and return the commit hash."""
        files = {file.name: file.read_bytes() for file in sorted(Path(directory).iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repositories.setdefault(repository, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def list_downloads(self):
        return [filename for method, _, filename in self.requests if method == "GET"]


class DownloadHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        match = re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", self.path)
        repository, revision, filename = map(unquote, match.groups())
        self.server.requests.append((self.command, revision, filename))
        revisions = self.server.repositories.get(repository)
        commit, files = (revisions or {}).get(revision, (None, {}))
        content = files.get(filename, b"")
        self.send_response(200 if filename in files else 404)
        if filename not in files:
            error_code = "EntryNotFound" if commit else "RevisionNotFound" if revisions else "RepoNotFound"
            self.send_header("X-Error-Code", error_code)
        if commit:
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture(name="hub")
def serve_mock_hub(tmp_path, monkeypatch):
    """A MockHub that huggingface_hub uses, with an empty cache and no token."""
    from huggingface_hub import constants

    server = MockHub(tmp_path / "huggingface")
    settings = dict(  # huggingface_hub reads the environment only on import
        ENDPOINT=server.endpoint,
        HUGGINGFACE_CO_URL_TEMPLATE=server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=server.environment["HF_HUB_CACHE"],
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        HF_HUB_DISABLE_TELEMETRY=True,
        HF_HUB_ETAG_TIMEOUT=100,
        HF_HUB_OFFLINE=False,
    )
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
