"""Search through a server that follows Search-R1's /retrieve convention."""

from __future__ import annotations

from dataclasses import replace
from urllib.parse import urlsplit

from erl.envs.search.passages import Passage, Search, row_passage
from erl.errors import InputError, RunError
from erl.system.http import Client, Server, ServerFailed
from erl.tasks.files import Row

_PLAIN_QUERY = "capital of France"


class ServerSearch(Search):
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        endpoint = url if urlsplit(url).path.strip("/") else f"{url.rstrip('/')}/retrieve"
        self._server = Server("search server", endpoint, timeout, retries)

    def check(self) -> None:
        _require_an_answer(self._server)

    def find(self, query: str, count: int) -> list[Passage]:
        """A query that the server chokes on is a fault of its attempt, and must not end the run."""
        try:
            return self._server.submit(_retrieve, query, count).result()
        except ServerFailed:
            _require_an_answer(replace(self._server, retries=0))
            raise


def _require_an_answer(server: Server) -> None:
    try:
        server.submit(_retrieve, _PLAIN_QUERY, 1).result()
    except ServerFailed as error:
        raise RunError(f"{error}. Start it, or correct its url.") from error


async def _retrieve(client: Client, query: str, count: int) -> list[Passage]:
    # Some versions of Search-R1's own server fail unless scores are asked for.
    answer = await client.call("POST", body={"queries": [query], "topk": count, "return_scores": True})
    try:
        documents = [hit.get("document", hit) for hit in answer["result"][0][:count]]
        rows = [{"contents": document} if isinstance(document, str) else document for document in documents]
        return [row_passage(Row(values, "a document", 0)) for values in rows]
    except (ValueError, LookupError, TypeError, AttributeError, InputError) as error:
        raise ServerFailed(
            f'expected {{"result": [[{{"document": {{"contents": ...}}}}]]}}, not {client.reason(answer)!r}'
        ) from error
