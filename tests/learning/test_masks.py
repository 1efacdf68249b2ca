"""Under a schema: the sampler and the learner against masks that come from listing every valid reply."""

import functools
from dataclasses import replace

import pytest
import torch
from pytest import approx

from erl.agents.agent import CallLog
from erl.chat.chat import Chat
from erl.config.schema import ModelConfig
from erl.credit import teacher
from erl.credit.rows import attempt_rows, with_weight
from erl.credit.terms import assign_credit, score
from erl.errors import InputError, RunError
from erl.learning import logprobs
from erl.models.fast_path import enable_fast_path
from erl.models.loading import load_model
from erl.models.matchers import Grammars
from erl.sampling.local.sampler import TransformersSampler
from erl.types import Attempt, Completion, End, Reply, Stop
from tests import made, naive, structured, tiny
from tests.structured import REPLIES, TEMPERATURE

PROMPT = (1, 10, 11)
BETWEEN = (1, 12)
# Each attempt's replies, with whether they were constrained. The third begins as the first does, but freely.
ATTEMPTS = [
    [(REPLIES[5], True), ((10, 3, 2), False), (REPLIES[-1], True)],
    [(REPLIES[20], True)],
    [(REPLIES[5][:9], False), (REPLIES[7][:17], True)],
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It scores more tokens than its tokenizer has, as many models do."""
    return structured.save(tmp_path_factory.mktemp("structured"), vocab_size=45)


@functools.cache
def constraint():
    return Chat(structured.tokenizer()).constraint(PROMPT, structured.SCHEMA)


def calls_of(replies, prompt=PROMPT):
    for ids, constrained in replies:
        yield prompt, ids, constrained
        prompt += ids + BETWEEN


def row_of(replies, prompt=PROMPT, context=99):
    calls = CallLog()
    for before, ids, constrained in calls_of(replies, prompt):
        calls.add(before, Completion(ids, (), Stop.EOS, 0, constraint() if constrained else None), Reply(""))
    (row,) = attempt_rows(Attempt("", "", calls.calls, End.DONE, False, ""), TEMPERATURE, context)
    return replace(row, term="first")


def test_the_sampler_draws_from_the_softmax_over_the_allowed_tokens(path):
    model = load_model(path, ModelConfig())
    sampler = TransformersSampler(model, torch.device("cpu"), torch.float32, 9999, True, Grammars(structured.tokenizer))
    plain = naive.load(path)
    for prompt, completion in structured.assert_enforced_and_scored_alike(sampler, made.learner(path)):
        expected = structured.naive_scores(plain, prompt, completion.ids, completion.constraint is not None)
        assert completion.logprobs == approx(expected.tolist(), abs=3e-5)


@pytest.mark.parametrize(
    ("kind", "budget", "own_head"),
    [("llama", 999, False), ("gemma2", 30, False), ("lfm2", 999, False), ("lfm2", 999, True)],
)
def test_the_gradient_is_that_of_a_naive_masked_loss(tmp_path, monkeypatch, kind, budget, own_head):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 45 * 7)
    monkeypatch.setitem(logprobs.SPAN_CHUNKS, "cpu", 2)
    if own_head:
        monkeypatch.setattr(
            "erl.learning.learner.enable_fast_path", lambda *given: replace(enable_fast_path(*given), head=None)
        )
    path = structured.save(tmp_path, kind, vocab_size=45)
    plain = naive.load(path)
    learner = made.learner(path, f"train.micro_batch_tokens={budget}", "algorithm.entropy_bonus=0.2")
    weights = [1.0, -0.5, 0.3]
    rows = [with_weight(row_of(replies), weight) for replies, weight in zip(ATTEMPTS, weights, strict=True)]
    rows = [
        replace(row, sampler_logprobs=now, clipped=True) for row, now in zip(rows, learner.logprobs(rows), strict=True)
    ]
    learner.update(rows, 1, 1e-3)
    loss = 0
    for replies, weight in zip(ATTEMPTS, weights, strict=True):
        for call in calls_of(replies):
            entropy = torch.distributions.Categorical(logits=structured.naive_logprobs(plain, *call)).entropy()
            loss -= weight * structured.naive_scores(plain, *call).sum() + 0.2 * entropy.sum()
    assert naive.gap(made.first_gradient(learner), naive.gradient(plain, loss)) < 1e-5


def test_a_token_with_no_alternative_has_no_gradient(path):
    row = with_weight(row_of([(REPLIES[0], True)], context=len(PROMPT) + len('{"a":"')), 1.0)
    learner = made.learner(path)
    assert learner.logprobs([row])[0].tolist() == [0.0] * 6
    assert learner.update([row], 1, 1e-3).grad_norm == 0


def test_a_teacher_is_masked_too_though_it_reads_another_prompt(path, monkeypatch):
    monkeypatch.setattr(teacher, "CANDIDATES", 5)  # more than a mask allows, so that none is left for the last bucket
    replies = [ATTEMPTS[0][0], ATTEMPTS[0][2]]
    hinted = (13, 14, *PROMPT)
    settings = made.config("algorithm.weights={first: 0, teacher: 1}")
    learner = made.learner(path, reference=True)
    rows = [row_of(replies), replace(row_of(replies, hinted), term="teacher")]
    learner.update(assign_credit([], score(rows, learner, settings), settings), 1, 1e-3)
    plain = naive.load(path)
    loss = 0
    for own, view in zip(calls_of(replies), calls_of(replies, hinted), strict=True):
        policy = structured.naive_logprobs(plain, *own)
        allowed = policy.isfinite()
        goal = structured.naive_logprobs(plain, *view).detach()
        loss += (policy[allowed].exp() * (policy[allowed] - goal[allowed])).sum()
    assert naive.gap(made.first_gradient(learner), naive.gradient(plain, loss)) < 1e-4


def test_a_reply_that_its_grammar_rules_out_stops_the_run(path):
    with pytest.raises(RunError, match="no --reasoning-parser"):
        made.learner(path).logprobs([row_of([((10, 11), True)])])


def test_a_tokenizer_of_whole_words_is_refused():
    with pytest.raises(InputError, match=r"model\.name: a schema"):
        Chat(tiny.tokenizer()).constraint(PROMPT, structured.SCHEMA)
