"""Passage search for question answering: BM25, dense vectors, or a server."""
