"""Search through a server that follows Search-R1's /retrieve convention."""

from __future__ import annotations

import time
from urllib.parse import urlsplit

import httpx

from erl.envs.search.passages import Passage, Search, row_passage
from erl.errors import InputError, RunError
from erl.system.addresses import is_local
from erl.tasks.files import Row

FIRST_PAUSE = 0.5  # seconds before the first retry; each later pause is twice as long
_PLAIN_QUERY = "capital of France"


class SearchFailed(Exception):
    """One query got no answer from a server that otherwise works. It ends the attempt as a fault."""


class ServerSearch(Search):
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        address = urlsplit(url)
        self._url = url if address.path.strip("/") else f"{url.rstrip('/')}/retrieve"
        self._retries = retries
        limits = httpx.Limits(max_connections=None)
        self._client = httpx.Client(timeout=timeout, trust_env=not is_local(url), limits=limits)

    def check(self) -> None:
        """Raise RunError unless the server answers a plain query."""
        try:
            self._retrying(_PLAIN_QUERY, 1, self._retries)
        except SearchFailed as error:
            raise self._down(error) from error

    def find(self, query: str, count: int) -> list[Passage]:
        try:
            return self._retrying(query, count, self._retries)
        except SearchFailed:
            try:  # a query that the server chokes on must not end the run
                self._retrying(_PLAIN_QUERY, count, 0)
            except SearchFailed as error:
                raise self._down(error) from error
            raise

    def close(self) -> None:
        self._client.close()

    def _retrying(self, query: str, count: int, retries: int) -> list[Passage]:
        for tried in range(retries):
            try:
                return self._request(query, count)
            except SearchFailed:
                time.sleep(min(FIRST_PAUSE * 2**tried, 30))
        return self._request(query, count)

    def _request(self, query: str, count: int) -> list[Passage]:
        try:
            # Some versions of Search-R1's own server fail unless scores are asked for.
            reply = self._client.post(self._url, json={"queries": [query], "topk": count, "return_scores": True})
        except httpx.HTTPError as error:
            raise SearchFailed(f"{type(error).__name__}: {error}") from error
        if not reply.is_success:
            raise SearchFailed(f"status {reply.status_code}")
        try:
            documents = [hit.get("document", hit) for hit in reply.json()["result"][0][:count]]
            rows = [{"contents": document} if isinstance(document, str) else document for document in documents]
            return [row_passage(Row(values, "a document", 0)) for values in rows]
        except (ValueError, LookupError, TypeError, AttributeError, InputError) as error:
            raise SearchFailed(
                f'expected {{"result": [[{{"document": {{"contents": ...}}}}]]}}, not {reply.text[:80]!r}'
            ) from error

    def _down(self, error: SearchFailed) -> RunError:
        return RunError(f"The search server at {self._url} keeps failing ({error}). Start it, or correct its url.")
