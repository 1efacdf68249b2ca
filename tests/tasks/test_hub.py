import contextlib
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from erl.errors import InputError
from erl.tasks.hub import local_path

COMMIT = "c0ffee" + "0" * 34
FILES = {
    "data/train-0.jsonl": b'{"prompt": "1+1?", "answer": 2}\n',
    "data/train-1.jsonl": b'{"prompt": "2+2?", "answer": 4}\n',
    "test.csv": b"prompt,answer\n3+3?,6\n",
    "unwanted.bin": b"x",
}


@contextlib.contextmanager
def hub(fetched):
    """The part of the Hub's protocol that its client needs, for the data set us/sums."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            name = path.partition(f"/datasets/us/sums/resolve/{COMMIT}/")[2]
            if path in ("/api/datasets/us/sums/revision/main", "/api/datasets/us/sums/revision/v1"):
                content = json.dumps({"id": "us/sums", "sha": COMMIT}).encode()
            elif path.startswith("/api/datasets/us/sums/tree/"):
                tree = [
                    {"type": "file", "path": file, "size": len(FILES[file]), "oid": oid(FILES[file])} for file in FILES
                ]
                content = json.dumps(tree).encode()
            else:
                content = FILES.get(name, b"")
            self.send_response(200 if content else 404)
            self.send_header("content-length", str(len(content)))
            self.send_header("etag", oid(content))
            self.send_header("x-repo-commit", COMMIT)
            self.end_headers()
            return name, content

        def do_GET(self):
            name, content = self.do_HEAD()
            fetched.extend([name] if name else [])
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def oid(content):
    return hashlib.sha1(content).hexdigest()


def check(url, folder, *settings, **variables):
    """In a process of its own, because the Hub's client reads its address once."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    inherited |= {"HF_ENDPOINT": url, "HF_HOME": str(folder), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    command = [Path(sys.executable).with_name("erl-data"), "check", "env.name=table", *settings]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True, timeout=300)


def test_only_the_named_files_are_fetched_and_they_then_open_offline(tmp_path):
    settings = ["env.train=hf://datasets/us/sums/data/train-*.jsonl", "env.eval=hf://datasets/us/sums@v1/test.csv"]
    fetched = []
    with hub(fetched) as url:
        online = check(url, tmp_path, *settings)
        offline = check(url, tmp_path, *settings, HF_HUB_OFFLINE="1")
    assert (online.stdout, online.stderr) == ("env.train: 2 tasks\nenv.eval: 1 tasks\n", "")
    assert offline.stdout == online.stdout
    assert sorted(fetched) == ["data/train-0.jsonl", "data/train-1.jsonl", "test.csv"]


@pytest.mark.parametrize(
    ("name", "message"), [("us/sums/absent.csv", "no such file"), ("us/none/a.csv", "Cannot fetch")]
)
def test_what_the_hub_lacks_is_refused_by_its_address(tmp_path, name, message):
    with hub([]) as url:
        result = check(url, tmp_path, f"env.train=hf://datasets/{name}")
    assert result.returncode == 2
    assert message in result.stderr
    assert f"hf://datasets/{name}" in result.stderr


@pytest.mark.parametrize("address", ["hf://us/sums/a.csv", "hf://datasets/us/sums", "hf://datasets/us/sums/../../a"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="must look like"):
        local_path(address)
