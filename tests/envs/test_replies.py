import pytest

from erl.envs.replies import CutOff, parse_action


@pytest.mark.parametrize(
    "reply",
    [
        "search: Ed Wood",
        "SEARCH:Ed Wood\n",
        "I cannot answer: the facts are missing.\n\nSearch: Ed Wood",
        "Let me look. Search: Ed Wood",
        '**Search:** "Ed Wood"',
        "```\nsearch: Ed Wood\n```",
        "`search: Ed Wood`",
        "search for Ed Wood",
        "<think>answer: maybe</think><search> Ed Wood </search>",
        "Thought 1: who is he?\nAction 1: Search[Ed Wood]",
        'search(query="Ed Wood")',
        '<tool_call>\n{"name": "local_search", "arguments": {"query": "Ed Wood", "top_k": 5}}\n</tool_call>',
        '```json\n{\n  "action": "search",\n  "query": "Ed Wood"\n}\n```',
        '{"function": {"name": "search", "arguments": "{\\"query\\": \\"Ed Wood\\"}"}}',
        '{\n"search": "Ed Wood"\n}',
        "search: Ed Wood\nObservation: He was American.\nanswer: yes",
    ],
)
def test_a_search_is_found(reply):
    assert parse_action(reply) == ("search", "Ed Wood")


@pytest.mark.parametrize(
    "reply",
    [
        "answer: Ed Wood",
        "Search: not needed.\nFinal Answer: **Ed Wood**",
        "Answer:\nEd Wood",
        "<answer>Ed Wood</answer>",
        "<ANSWER>Ed Wood",
        "So the answer is Ed Wood",
        "answer: \\boxed{\\text{Ed Wood}}",
        "Finish[Ed Wood]",
        '{"answer": "Ed Wood"}',
    ],
)
def test_an_answer_is_found(reply):
    assert parse_action(reply) == ("answer", "Ed Wood")


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "answer:",
        "Some research: none",
        "<think>answer: x",
        '{"a": ' * 5000,
        "<search>" * 5000,
        "search[" + "\n" * 9999,
    ],
    ids=lambda reply: reply[:16],
)
def test_other_text_is_no_action(reply):
    assert parse_action(reply) is None


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("answer: Ed Wood", ("answer", "Ed Wood")),
        ("<search>Ed Wood</search> and then I", ("search", "Ed Wood")),
        ("So.\nanswer: Ed Wood\nHe was", ("answer", "Ed Wood")),
        ("It is \\boxed{12} as the", ("answer", "12")),
        ("answer: Ed Wood, or perhaps", None),
        ("I think that the answer is Ed", None),
        ("Let me look. <search>Ed Wo", None),
    ],
)
def test_a_reply_that_was_cut_off_has_an_action_only_where_that_is_complete(reply, action):
    assert parse_action(CutOff(reply)) == action


def test_a_marker_in_a_query_is_text():
    query = "what do <answer>7</answer> and </think> mean"
    assert parse_action(f'{{"name": "search", "arguments": {{"query": "{query}"}}}}') == ("search", query)
