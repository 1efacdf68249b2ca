import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from erl.errors import InputError, RunError
from erl.logs.conversations import Mark
from erl.logs.reading import ReadingOptions, read_logs
from erl.runs.episodes import evaluation_records
from erl.types import Attempt, Call, Completion, End, Reply, Stop, Task, ToolCall
from tests.logs import formats
from tests.logs.formats import CHATS, FORMATS, WEATHER, call, chat, model_call, reply, result, save, span, system, user
from tests.needs import ROOT


@pytest.fixture
def read(tmp_path):
    return lambda rows, **options: read_logs(save(tmp_path / "logs.jsonl", rows), ReadingOptions(**options))


def turns(conversations):
    return [(each.reply(turn)["content"], turn.mark, turn.feedback) for each in conversations for turn in each.turns]


def marks(conversations):
    return [mark for _, mark, _ in turns(conversations)]


def reasons(conversations):
    return [turn.reason for each in conversations for turn in each.turns]


def marked(*values, name="reward"):
    return [chat(user("Well?"), reply("Fine."), **{name: value}) for value in values]


def pair(prompt, text, **more):
    return {"request": {"messages": prompt}, "response": formats.completion("same", reply(text)), **more}


def test_each_reply_has_its_mark_and_its_feedback_or_else_the_next_message(read):
    conversations = read(CHATS)
    assert turns(conversations) == [
        ("4", "good", ""),
        ("4", "unmarked", "And 3 + 3?"),
        ("7", "bad", "6."),
        ("Milk", "bad", "No, cheese."),
        ("Cheese", "good", ""),
        ("", "bad", "Snow.\nNo such city."),
        ("Again.", "unmarked", "Sun."),
        ("Rome.", "good", ""),
    ]
    assert [turn.is_next_message for turn in conversations[1].turns] == [True, False]
    assert conversations[1].prompt(conversations[1].turns[1]) == tuple(CHATS[1]["messages"][:4])


@pytest.mark.parametrize("written", FORMATS[1:])
def test_the_same_conversations_are_read_the_same_in_every_format(read, written):
    assert read(written(CHATS)) == read(CHATS)


@pytest.mark.parametrize("written", FORMATS)
def test_every_format_may_stand_in_csv_and_parquet(read, tmp_path, written):
    rows = list(written(CHATS))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [
        {name: json.dumps(row[name]) if isinstance(row.get(name), list | dict) else row.get(name) for name in columns}
        for row in rows
    ]
    with (tmp_path / "logs.csv").open("w") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(cells)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), tmp_path / "logs.parquet")
    for name in ("logs.csv", "logs.parquet"):
        assert read_logs(tmp_path / name, ReadingOptions()) == read(CHATS)


@given(
    st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xy")), min_size=1, max_size=4), min_size=1),
    st.sampled_from(FORMATS[2:]),
    st.randoms(use_true_random=False),
)
def test_calls_in_any_order_give_each_reply_once_with_the_message_after_it(tmp_path_factory, scripts, written, random):
    """With two words a side, many conversations begin alike, or are alike."""
    chats = [chat(*(each for asked, said in script for each in (user(asked), reply(said)))) for script in scripts]
    rows = list(written(chats))
    random.shuffle(rows)

    def read(rows):
        conversations = read_logs(save(tmp_path_factory.mktemp("logs") / "logs.jsonl", rows), ReadingOptions())
        return sorted(
            str((each.messages[: turn.index + 1], turn.feedback)) for each in conversations for turn in each.turns
        )

    assert read(rows) == read(chats)


def test_a_chats_mark_goes_to_its_last_reply_and_says_so(read, caplog):
    messages = (user("Käse?"), reply("Milk"), user("No."), reply("Cheese"), user("Thanks."))
    assert turns(read([chat(*messages, reward=1)])) == [("Milk", "unmarked", "No."), ("Cheese", "good", "Thanks.")]
    assert re.search(r"1 chats have one mark for several replies .*line 1", caplog.text)
    assert marks(read([chat(user("Käse?"), reply("Milk", label=False), label=True)])) == ["bad"]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (True, False),
        ("TRUE", "false"),
        (1, 0),
        ("1.0", "-1"),
        ("thumbs_up", "Thumbs Down"),
        ("👍", "👎"),
        ("yes", "no"),
    ],
)
@pytest.mark.parametrize("name", ["reward", "Label", "success"])
def test_marks_that_can_mean_only_one_thing(read, name, good, bad):
    assert marks(read(marked(good, bad, None, "", name=name))) == ["good", "bad", "unmarked", "unmarked"]


def test_a_bare_thumb_as_feedback_is_a_mark(read):
    rows = [chat(user("Käse?"), reply("Milk"), user("Cheese!"), feedback="thumbs_down")]
    assert turns(read(rows)) == [("Milk", "bad", "Cheese!")]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        (marked(1, 5), r"line 2: `reward` is 5, which may be good or bad.*env.options.good_from"),
        (marked(0.7), r"line 1: `reward` is 0.7"),
        (marked(1, 0, -1), r"line 2: `reward` is 0, which may be bad or no vote, since it is -1 at .*line 3"),
        (marked("inf"), r"line 1: `reward` is 'inf'"),
        (marked("card_arrival", name="label"), r"line 1: `label` is 'card_arrival', which says neither"),
        (marked({"stars": 1}, name="feedback"), r"line 1: `feedback` must be text"),
        ([chat(user("Sad?"), reply("Positive."), label="negative")], r"line 1: .* or be the right answer"),
        ([chat(user("Well?"), reply("Fine."), reward=1, label="bad")], r"`reward` says good and `label` says bad"),
        ([chat(user("Well?"), reply("Fine."), user("No.") | {"reward": 0})], r"line 1: message 3 has a `reward`"),
        ([pair([user("a")], "b"), pair([user("a"), reply("b"), user("c")], "d", reward=3)], r"line 2: `reward` is 3"),
    ],
)
def test_a_mark_that_could_mean_two_things_is_refused(read, rows, problem):
    with pytest.raises(InputError, match=problem):
        read(rows)


def test_thresholds_say_what_numbers_mean(read):
    assert marks(read(marked(1, 2, 3, 4, True), good_from=4, bad_up_to=2)) == ["bad", "bad", "unmarked", "good", "good"]
    assert marks(read(marked(-1, 0, 1), good_from=1, bad_up_to=-1)) == ["bad", "unmarked", "good"]
    for options in ({"good_from": 4}, {"good_from": 2, "bad_up_to": 4}):
        with pytest.raises(InputError, match=r"env.options.bad_up_to"):
            read(marked(1), **options)


def test_what_real_logs_hold_is_unusable_and_stops_nothing(read):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
    cut = formats.completion("r", reply("Once upon"), "length")
    several = formats.completion("r", reply("One"))
    several["choices"] *= 2
    found = read(
        [
            chat(reply("Hello!"), user("Hi."), reply("Yes?", label=True), picture, reply("A cat.", label=False)),
            chat(user("Hi."), reply(None, label=True), user("Hi?"), reply("Hm.", weight=0)),
            pair([picture], "A cat.", label=True),
            {"request": {"messages": [user("A tale?")]}, "response": cut, "label": True},
            {"request": {"messages": [user("A tale?")]}, "response": cut, "label": False},
            {"request": {"messages": [user("Pick.")]}, "response": several, "label": True},
            {"request": {"input": "More.", "previous_response_id": "gone"}, "response": {"output": []}},
            {
                "request": {"messages": [user("And?")], "thread": {"type": "continue", "previous_message_id": "m"}},
                "response": {"role": "assistant", "content": [{"type": "text", "text": "So."}]},
            },
        ]
    )
    words = ["no message", "", "picture", "empty", "weight", "picture", "length", "", "several", "do not hold"]
    words.append("thread")
    for word, reason, mark in zip(words, reasons(found), marks(found), strict=True):
        assert word in reason
        assert (mark is Mark.UNUSABLE) == bool(word)


def test_a_call_whose_arguments_are_no_json_is_a_reply_like_any_other(read):
    broken = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": '}}
    chats = [chat(user("Oslo?"), reply("", tool_calls=[broken], label=False), result("a", "Bad JSON."), reply("Oh."))]
    (found,) = read(chats)
    assert found.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"city": '
    assert turns([found])[0] == ("", "bad", "Bad JSON.")
    assert read(formats.chat_completions(chats)) == [found]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "completion": "b"}, "expected a chat in `messages`"),
        ({"messages": "a"}, "expected `messages`"),
        (chat(user("a"), {"role": "critic", "content": "b"}), "message 2 has the role 'critic'"),
        (pair([{"content": "a"}], "b"), r"messages\[0\].role"),
        (pair([], "b"), "the request holds no message"),
        ({"request": {"messages": []}, "response": "data: {}"}, "`response` must be the API's JSON object"),
        ({"request": {"messages": []}, "response": {"text": "b"}}, "`response` has none of"),
        (span("1", {"gen_ai.input.messages": "words"}), "gen_ai.input.messages is not valid JSON"),
        (span("1", {"gen_ai.input.messages": '[{"role": "user"}]'}), r"gen_ai.input.messages\[0\].parts"),
        ({"resourceSpans": [{"scopeSpans": 3}]}, "scopeSpans must be an array"),
        ({"task": "t", "first": {"turns": 3}}, "this is not an episode"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, row, problem):
    with pytest.raises(InputError, match=rf"logs.jsonl, line 2: {problem}"):
        read([CHATS[0], row])


def test_that_a_request_succeeded_does_not_make_its_reply_good(read):
    assert marks(read([pair([user("a")], "b", success=True)])) == ["unmarked"]


def test_examples_in_a_prompt_are_no_turns_and_columns_stay_with_their_call(read):
    examples = [user("1?"), reply("one"), user("2?")]
    (found,) = read([pair(examples, "two", answer=2), pair([*examples, reply("two"), user("3?")], "tree", answer=3)])
    assert turns([found]) == [("two", "unmarked", "3?"), ("tree", "unmarked", "")]
    assert [found.columns_of(turn)["answer"] for turn in found.turns] == [2, 3]


def test_a_new_system_prompt_keeps_each_replys_own_prompt_its_feedback_and_its_thread(read):
    first, second = read(
        [
            pair([system("It is 9:00."), user("Time?")], "<think>Hm.</think>Ten. ", label=False),
            pair([system("It is 9:01."), user("Time?"), reply("Ten."), user("Wrong.")], "Nine."),
        ]
    )
    assert turns([first, second]) == [("<think>Hm.</think>Ten. ", "bad", "Wrong."), ("Nine.", "unmarked", "")]
    assert [each.messages[0]["content"] for each in (first, second)] == ["It is 9:00.", "It is 9:01."]
    assert first.thread == second.thread


def test_a_reply_that_was_drawn_again_is_a_branch_of_the_same_thread(read):
    history = [user("a"), reply("b"), user("c")]
    found = read([pair(history[:1], "b"), pair(history, "d"), pair(history, "e"), pair([user("z")], "b")])
    assert [text for text, _, _ in turns(found)] == ["b", "d", "e", "b"]
    assert found[0].thread == found[1].thread != found[2].thread


def test_an_id_joins_a_shortened_history_and_keeps_equal_conversations_apart(read):
    found = read(
        [
            pair([user("a")], "b", conversation_id=1, label=False),
            pair([user("a")], "b", conversation_id=2, label=True),
            pair([user("a"), reply("b"), user("No.")], "c", conversation_id=1),
            pair([user("No."), reply("c"), user("Still no.")], "d", conversation_id=1),
        ]
    )
    assert turns(found) == [
        ("b", "bad", "No."),
        ("c", "unmarked", "Still no."),
        ("b", "good", ""),
        ("d", "unmarked", ""),
    ]
    assert found[0].thread == found[2].thread != found[1].thread


def test_a_request_that_failed_still_gives_feedback_and_its_retry_is_the_next_turn(read, caplog):
    history = [user("a"), reply("b"), user("No.")]
    failed = {"request": {"messages": history}, "response": {"error": {"message": "Busy."}}}
    assert turns(read([pair(history[:1], "b"), failed])) == [("b", "unmarked", "No.")]
    assert re.search(r"1 logged requests have no `response`.*line 2", caplog.text)
    assert read([pair(history[:1], "b"), failed, pair(history, "c")]) == read([chat(*history, reply("c"))])


def test_a_conversation_that_the_server_keeps_gets_its_history_back(read):
    rows = [
        {"request": {"input": asked, "conversation": "c"}, "response": {"id": said, "output": [reply(said)]}}
        for asked, said in ("ab", "cd")
    ]
    assert read(rows) == read([chat(user("a"), reply("b"), user("c"), reply("d"))])


def evaluation(name, **scores):
    return {"gen_ai.evaluation.name": name} | {f"gen_ai.evaluation.score.{key}": value for key, value in scores.items()}


def test_an_agents_span_repeats_no_reply_and_its_mark_goes_to_its_last_call(read):
    history = [user("a"), reply("b"), user("c")]
    last = span("2", model_call(history, reply("d")), parent="9")
    agent = model_call(history[:1], reply("d")) | {"gen_ai.operation.name": "invoke_agent", "reward": 0}
    rows = [span("1", model_call(history[:1], reply("b")), parent="9"), last, last, span("9", agent)]
    assert turns(read(rows)) == [("b", "unmarked", "c"), ("d", "bad", "")]


def test_spans_of_an_unknown_operation_are_not_left_out_in_silence(read, caplog):
    rows = [
        span(name, model_call([user("a")], reply(name)) | {"gen_ai.operation.name": name}) for name in ("Chat", "plan")
    ]
    assert turns(read(rows)) == [("Chat", "unmarked", "")]
    assert "line 2: spans of the operation 'plan' are left out" in caplog.text


def test_of_several_evaluations_the_user_names_the_one_that_counts(read):
    answered = span("1", model_call([user("a")], reply("b")))
    scores = [evaluation("toxicity", value=0), evaluation("relevance", value=1, label="relevant")]
    answered["events"] = [{"attributes": each} for each in scores]
    with pytest.raises(InputError, match=r"'relevance', 'toxicity'. Name the one .* env.options.evaluation"):
        read([answered])
    with pytest.raises(InputError, match="the logs have no 'thumbs'"):
        read([answered], evaluation="thumbs")
    assert marks(read([answered], evaluation="relevance")) == ["good"]


def test_spans_without_their_messages_are_unusable_and_if_all_are_the_way_out_is_named(read):
    bare = span("1", {"gen_ai.operation.name": "chat"})
    with pytest.raises(InputError, match=r"line 1: .*CAPTURE_MESSAGE_CONTENT"):
        read([bare])
    whole = model_call([user("a")], reply("b"))
    cut = span("3", whole | {"gen_ai.input.messages": whole["gen_ai.input.messages"][:20]})
    assert marks(read([bare, span("2", whole), cut])) == ["unmarked", "unusable", "unusable"]


def test_a_span_whose_model_read_more_tokens_than_it_holds_lacks_its_history(read):
    asked = model_call([user("And then?")], reply("b")) | {"openai.api.type": "responses"}
    rows = [span(str(tokens), asked | {"gen_ai.usage.input_tokens": tokens}) for tokens in (80, 900)]
    assert marks(read(rows)) == ["unmarked", "unusable"]


def stored(*turns, success=False, feedback="", tools=()):
    """An episode whose turns are (the prompt, the reply, what came back)."""
    calls = [
        Call(0, (), Completion((1,), (0.0,), Stop.EOS, 0), said, answer, messages=tuple(prompt), tools=tools)
        for prompt, said, answer in turns
    ]
    attempt = Attempt("", turns[0][0][0]["content"], tuple(calls), End.DONE, success, feedback)
    return evaluation_records([(Task("train-0", "echo", {}), [attempt])])[0]


def test_our_own_episodes_are_read_as_the_same_chats_are(read):
    asking = reply("", tool_calls=[call("call00007", city="Oslo")])
    sent_back = reply(
        "", tool_calls=[{**call("call00007"), "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    )
    episode = stored(
        ([user("Oslo?")], Reply("", tool_calls=(ToolCall("weather", {"city": "Oslo"}),)), "Snow."),
        ([user("Oslo?"), sent_back, result("call00007", "Snow.")], Reply("Sun."), "Over."),
        feedback="It snows.",
        tools=(WEATHER,),
    )
    messages = [user("Oslo?"), asking, result("call00007", "Snow."), reply("Sun."), user("Over.")]
    assert read([episode]) == read([chat(*messages, tools=[WEATHER], label=False, feedback="It snows.")])
    del episode["first"]["tools"]
    assert marks(read([episode])) == ["unusable", "unusable"]
    episode["first"]["end"] = "error"
    assert reasons(read([episode])) == ["a fault ended the attempt"]


@pytest.mark.parametrize("release", ["e5a289d", "068ff73", "068ff73-more", "format-1"])
def test_the_episodes_of_earlier_releases_give_their_first_attempts(release):
    files = sorted((ROOT / "tests" / "fixtures" / release).glob("**/episodes/*.jsonl"))
    assert files
    for file in files:
        attempts = [json.loads(line)["first"] for line in file.read_text().splitlines()]
        said = [turn.get("answer", turn["text"]) for attempt in attempts for turn in attempt["turns"]]
        found = read_logs(file, ReadingOptions())
        assert [text for text, _, _ in turns(found)] == said
        assert all(mark != "good" for mark in marks(found)) or any(attempt["success"] for attempt in attempts)


@pytest.mark.parametrize("written", [list, formats.chat_completions, formats.console_spans])
def test_the_users_function_sees_each_whole_chat_before_its_marks_are_read(read, tmp_path, written):
    (tmp_path / f"clean_{written.__name__}.py").write_text(
        "def clean(chat):\n"
        "    for message in chat['messages']:\n"
        "        message['content'] += '!'\n"
        "        if 'label' in message:\n"
        "            message['label'] = message['label'] == 'great'\n"
        "    return None if 'secret' in chat['messages'][-1]['content'] else chat\n"
    )
    chats = [chat(user("a"), reply("b"), user("c"), reply(text, label="great")) for text in ("d", "secret", "e")]
    found = read(written(chats), rewrite=f"{tmp_path}/clean_{written.__name__}.py:clean")
    assert found == read([chat(user("a!"), reply("b!"), user("c!"), reply(text, label=True)) for text in ("d!", "e!")])


def test_a_filter_finds_a_calls_columns_where_it_finds_a_chats(read, tmp_path):
    (tmp_path / "consent.py").write_text("keep = lambda chat: None if chat.get('opted_out') else chat\n")
    rows = [
        pair([user("a")], "b"),
        pair([user("a"), reply("b"), user("c")], "d", opted_out=True),
        pair([user("e")], "f"),
    ]
    assert turns(read(rows, rewrite=f"{tmp_path}/consent.py:keep")) == [("f", "unmarked", "")]


def test_a_function_that_gives_no_chat_is_named(read, tmp_path):
    (tmp_path / "no_chat.py").write_text(
        "keep = lambda chat: True\ndrop = lambda chat: None\nfail = lambda chat: 1 / 0\n"
    )
    with pytest.raises(InputError, match=r"env.options.rewrite: .* must return the chat.*line 1"):
        read(CHATS, rewrite=f"{tmp_path}/no_chat.py:keep")
    with pytest.raises(InputError, match=r"env.options.rewrite left none"):
        read(CHATS, rewrite=f"{tmp_path}/no_chat.py:drop")
    with pytest.raises(RunError, match="ZeroDivisionError"):
        read(CHATS, rewrite=f"{tmp_path}/no_chat.py:fail")
