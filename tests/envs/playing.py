"""Loads and plays environments the way a run does."""

import asyncio
import contextlib
import http.server
import json
import threading

import erl
from erl.config.schema import SourceConfig
from erl.envs.adapters.custom import CustomSuite
from erl.envs.catalog import load_sources
from erl.envs.runtime.pool import EnvPool
from erl.types import Task

TASK = Task("task", "mine", {})


def load(**env):
    """The one source of a config with these keys under `env`."""
    config = erl.load_config(None, {f"env.{key}": value for key, value in env.items()})
    (source,) = load_sources(config.env, config.seed).values()
    return source


def play(source, *replies, task=0):
    """The start and then each step."""

    async def attempt(pool):
        async with pool.open(source.train[task]) as env:
            start = erl.Start(**vars(await env.reset()))
            return [start, *[await env.step(reply) for reply in replies]]

    with contextlib.closing(EnvPool({source.suite.name: source.suite})) as pool:
        return asyncio.run(attempt(pool))


def pool_of(name, serial=False, context=None, **settings):
    """A pool that plays TASK on a class, given as itself or by its name."""
    name = name if isinstance(name, str) else f"{name.__module__}:{name.__name__}"
    suite = CustomSuite(TASK.source, SourceConfig(name=name, **settings), "env", 0)
    return EnvPool({TASK.source: suite}, serial=serial, context=context)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def serving(answer):
    """The address of a local server. `answer(path, body)` gives (status, bytes), and may add a false length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            status, content, *length = answer(self.path, self.rfile.read(int(self.headers["content-length"] or 0)))
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-length", str(length[0] if length else len(content)))
                self.end_headers()
                self.wfile.write(content)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
