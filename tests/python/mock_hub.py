"""A stand-in for the Hugging Face hub and its storage, as two servers on the loopback interface."""

import hashlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "owner/model"
COMMIT = "1" * 40


@dataclass
class Request:
    host: str
    method: str
    file: str
    authorization: str | None
    range: str | None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, body=b"", cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_at])

    def send_content(self, name, content, headers):
        hub = self.server.hub
        wanted = self.headers["Range"] if hub.resumes else None
        start = int(wanted.removeprefix("bytes=").rstrip("-")) if wanted else 0
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        cut_at = max(hub.cut[name] - start, 0) if name in hub.cut else None
        body = content[::-1] if name in hub.corrupt else content
        self.reply(206 if wanted else 200, headers, body[start:], cut_at)

    def do_GET(self):
        hub = self.server.hub
        host = "storage" if self.server is hub.storage else "hub"
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        authorization = self.headers["Authorization"]
        hub.requests.append(Request(host, self.command, name, authorization, self.headers["Range"]))
        commit = hub.revisions.get(revision, revision)
        if hub.limits.get((self.command, name)):
            return self.reply(429, {"Retry-After": hub.limits[self.command, name].pop()}, b"slow down")
        if repository != NAME:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if host == "hub" and hub.token and authorization != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        content, headers = hub.commits[commit].get(name), {"X-Repo-Commit": commit}
        if content is None:
            return self.reply(404, {**headers, "X-Error-Code": "EntryNotFound"})
        if host == "storage" and hub.circles:
            return self.reply(302, {"Location": self.path})
        if host == "storage":
            return self.send_content(name, content, {"ETag": '"of-the-storage"'})
        if name == "tokenizer.json" or name.endswith(".safetensors"):
            headers["X-Linked-Etag"] = f'"{hub.etag or hashlib.sha256(content).hexdigest()}"'
            headers["X-Linked-Size"] = len(content)
            return self.reply(
                302, {**headers, "Location": f"http://localhost:{hub.storage.server_port}{self.path}"}
            )
        git_id = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        return self.send_content(name, content, {**headers, "ETag": f'"{git_id}"'})

    do_HEAD = do_GET


class MockHub:
    """Serves one repository. Large files are redirected to the storage, which has another host name."""

    def __init__(self, files):
        self.commits, self.revisions = {COMMIT: files}, {"main": COMMIT}
        self.requests = []
        self.token = self.etag = None
        self.cut = {}  # the byte of each file at which its connection drops
        self.limits = {}  # for a method and a file, the seconds that each refusal asks for
        self.corrupt = set()
        self.resumes = True
        self.circles = False  # the storage redirects to itself
        self.front, self.storage = self.start_server(), self.start_server()
        self.url = f"http://127.0.0.1:{self.front.server_port}"

    def start_server(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub = self
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def downloaded(self):
        return {request.file for request in self.requests if request.method == "GET"}

    def stop(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()
