"""The tokens that a constraint allows next. The sampler and the learner both ask here, and vLLM asks llguidance too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from erl.errors import InputError, RunError
from erl.system.schemas import BadSchema, first_sentence
from erl.types import Constraint

Mask = bytes  # a bit for each token, lowest first, which is set if it is allowed


class Grammars:
    """Compiles constraints for one tokenizer, which is read only once the first is met."""

    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        self._load_tokenizer = load_tokenizer
        self._compiled = functools.lru_cache(64)(self._compile)

    @functools.cached_property
    def vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # which imports transformers

        tokenizer = self._load_tokenizer()
        try:
            return from_tokenizer(tokenizer)
        except ValueError as error:
            raise InputError(
                f"model.name: a schema or a forced tool call needs a tokenizer that can write any byte ({error})."
            ) from error

    def start(self, constraint: Constraint) -> Matcher:
        """At the start of a reply. BadSchema if the grammar does not compile."""
        return Matcher(self._compiled(constraint).deep_copy())

    def along(self, constraint: Constraint, ids: Sequence[int]) -> list[Mask]:
        """The mask under which each token of a reply was drawn."""
        matcher = self.start(constraint)
        masks = []
        for token in ids:
            masks.append(matcher.mask())
            matcher.advance(token)
        return masks

    def _compile(self, constraint: Constraint) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary, constraint.grammar, log_level=0)
        matcher.compute_bitmask()  # some grammars fail only now
        if matcher.is_error():
            raise BadSchema(first_sentence(matcher.get_error()))
        return matcher


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> Mask:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = first_sentence(self._matcher.get_error())
            raise RunError(f"A schema could not be followed to the end of a reply ({reason}). Make it simpler.")
        return mask

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise RunError(
                f"The sampler drew token {token}, which the reply's schema rules out. "
                "A vLLM server must have the model's own tokenizer, and no --reasoning-parser."
            )
