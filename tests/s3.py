"""A real S3 server on loopback, behind a proxy that records requests and injects faults.

The fixture `s3` gives a test a bucket of its own, and points this process's environment at it.
"""

import contextlib
import http.client
import http.server
import os
import socket
import struct
import subprocess
import threading
import time
import urllib.parse
import uuid
from typing import NamedTuple

import pytest

from tests.ports import free_port
from yafsdp import retries

KEY, SECRET = "tests", "not-a-secret"
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


def environment(port):
    """With these variables a client talks to that port alone, whatever the machine has set up."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def _is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


@contextlib.contextmanager
def minio(folder):
    """Runs MinIO on the data in `folder`, and gives its port."""
    from tests.deploy.support import program  # It loads the command line.

    port = free_port()
    settings = {"UPDATE": "off", "BROWSER": "off", "ROOT_USER": KEY, "ROOT_PASSWORD": SECRET}
    env = {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(folder)}
    command = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    with subprocess.Popen(
        [*command, folder / "data"], env=env, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


class Request(NamedTuple):
    method: str
    key: str  # It is empty for a listing.
    query: dict
    headers: dict


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # The client may be killed.
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return self.reset()
        url = urllib.parse.urlsplit(self.path)
        key = urllib.parse.unquote(url.path)[1:].partition("/")[2]
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request, owner = Request(self.command, key, query, headers), self.server.owner
        with owner.lock:
            owner.requests.append(request)
            fault = owner.fault(request)
        if fault == "reset":
            return self.reset()
        if isinstance(fault, int):
            code = _CODES.get(fault, fault)
            text = f"<Error><Code>{code}</Code><Message>injected</Message></Error>"
            return self.answer(fault, {"content-length": len(text)}, text.encode())
        upstream = http.client.HTTPConnection("127.0.0.1", owner.upstream)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        fields = {name.lower(): value for name, value in response.getheaders()}
        fields.pop("transfer-encoding", None)
        fields.setdefault("content-length", len(data))
        if fault != "lost":
            self.answer(response.status, fields, data[: len(data) // 2] if fault else data)
        if fault:
            self.reset()

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def answer(self, status, fields, data):
        self.send_response_only(status)
        for name, value in fields.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


class Bucket:
    """A new bucket at `url`, which a process with the variables `env` reaches through the proxy.

    `fault(request)` returns None, an HTTP status, "reset" (the server never sees the request),
    "lost" (it does, and its answer is lost) or "cut" (half of the answer arrives). `requests` lists
    all that came. `fs` is an s3fs that goes around the proxy, and takes URLs.
    """

    def __init__(self, upstream):
        import fsspec

        self.upstream, self.lock = upstream, threading.Lock()
        self.requests, self.fault = [], lambda request: None
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self._proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
        self._proxy.owner = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.02,), daemon=True).start()
        self.env = environment(self._proxy.server_port)
        self.fs = fsspec.filesystem(
            "s3",
            endpoint_url=f"http://127.0.0.1:{upstream}",
            key=KEY,
            secret=SECRET,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )
        self.fs.call_s3("create_bucket", Bucket=self.name)

    def keys(self):
        return sorted(path.partition("/")[2] for path in self.fs.find(self.name))

    def unfinished_uploads(self):
        """The keys of the multipart uploads that were begun here, and are still open."""
        begun = {r.key for r in self.requests if r.method == "POST" and "uploads" in r.query}
        listed = (
            self.fs.call_s3("list_multipart_uploads", Bucket=self.name, Prefix=key) for key in begun
        )
        return sorted(upload["Key"] for page in listed for upload in page.get("Uploads", []))

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch, tmp_path_factory):
    """A `Bucket`. This process repeats a failed request twice, with no pause."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(retries, "PAUSES_S", (0, 0))
    with contextlib.closing(Bucket(s3_port)) as bucket:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        yield bucket
