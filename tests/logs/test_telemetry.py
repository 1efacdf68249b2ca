"""Spans as OpenTelemetry's own instrumentation writes them for the `openai` client, which calls a server of ours."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import erl
from erl.learning.learner import Learner
from erl.logs.reading import ReadingOptions, read_logs
from tests import needs, tiny
from tests.logs import formats
from tests.logs.formats import CHATS, FORMATS, chat, reply, save, system, user

pytestmark = [needs.package("openai"), needs.package("opentelemetry")]


@pytest.fixture
def server():
    """It answers with the bodies in its `answers`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(self.server.answers.pop(0)).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def record(server, tmp_path, monkeypatch):
    """Makes the calls of these pairs, and reports their marks as evaluations. Gives the console's file and OTLP's."""
    import openai
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs import export as logs
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace import export as traces
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    def ask(client, pair):
        response = pair["response"]
        if "choices" in response:
            server.answers.append(response)
            return client.chat.completions.create(**pair["request"])
        output = [item | {"status": "completed"} for item in response["output"]]
        server.answers.append(response | {"output": output, "status": "completed"})
        return client.responses.create(model="m", **pair["request"])

    def record(pairs, capture="SPAN_ONLY"):
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", capture)
        spans, events = InMemorySpanExporter(), logs.InMemoryLogRecordExporter()
        tracing, logging = TracerProvider(shutdown_on_exit=False), LoggerProvider(shutdown_on_exit=False)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.server_port}/v1", api_key="none", max_retries=0)
        with (tmp_path / "console.json").open("w") as file, client:
            for exporter in (spans, traces.ConsoleSpanExporter(out=file)):
                tracing.add_span_processor(traces.SimpleSpanProcessor(exporter))
            for exporter in (events, logs.ConsoleLogRecordExporter(out=file)):
                logging.add_log_record_processor(logs.SimpleLogRecordProcessor(exporter))
            OpenAIInstrumentor().instrument(tracer_provider=tracing, logger_provider=logging)
            try:
                answers = [ask(client, pair) for pair in pairs]
            finally:
                OpenAIInstrumentor().uninstrument()
            for answer, pair in zip(answers, pairs, strict=True):
                if "label" in pair:
                    attributes = {
                        "gen_ai.evaluation.name": "thumbs",
                        "gen_ai.evaluation.score.value": int(pair["label"]),
                        "gen_ai.evaluation.explanation": pair.get("feedback", ""),
                        "gen_ai.response.id": answer.id,
                    }
                    logging.get_logger("app").emit(event_name="gen_ai.evaluation.result", attributes=attributes)
        batches = [encode_logs(events.get_finished_logs()), encode_spans(spans.get_finished_spans())]
        return tmp_path / "console.json", save(tmp_path / "otlp.jsonl", map(MessageToDict, batches))

    return record


@pytest.mark.parametrize(
    ("written", "capture"),
    [
        (formats.chat_completions, "SPAN_ONLY"),
        (formats.chat_completions, "EVENT_ONLY"),
        (formats.responses, "SPAN_AND_EVENT"),
    ],
)
def test_real_spans_and_events_give_the_conversations_that_were_held(record, tmp_path, written, capture):
    held = read_logs(save(tmp_path / "chats.jsonl", CHATS), ReadingOptions())
    for file in record(list(written(CHATS)), capture):
        assert read_logs(file, ReadingOptions(evaluation="thumbs")) == held


def test_real_spans_do_not_say_that_the_server_kept_the_history_so_the_user_is_told(record, caplog):
    console, _ = record(list(formats.kept_responses(CHATS)))
    reasons = [turn.reason for each in read_logs(console, ReadingOptions()) for turn in each.turns]
    assert reasons[-2:] == ["the server kept its history, which the span does not hold"] * 2
    assert "If the agent sends previous_response_id" in caplog.text
    assert "The evaluation 'thumbs' is taken to say" in caplog.text


def test_real_spans_train_the_rows_that_every_other_format_does(record, model, tmp_path, monkeypatch):
    chats = [
        chat(system("echo"), user("sun"), reply("b", label=False, feedback="wrong a")),
        chat(user("moon"), reply("c", label=False), user("wrong b"), reply("b", label=True)),
        chat(user("star"), reply("c", label=True)),
    ]
    trained = []
    update = Learner.update

    def recording(self, samples, *arguments):
        trained[-1] += [(row.term, row.ids, row.positions.tolist(), row.advantages.tolist()) for row in samples]
        return update(self, samples, *arguments)

    monkeypatch.setattr(Learner, "update", recording)
    files = [save(tmp_path / f"{written.__name__}.jsonl", written(chats)) for written in FORMATS]
    for file in [*files, *record(list(formats.chat_completions(chats)))]:
        trained.append([])
        settings = [
            f"model={{name: '{model}', dtype: float32}}",
            f"env={{train: '{file}', options: {{held_out: 0}}}}",
            "algorithm.prompts=bare",
            "rollout={temperature: 1, max_turn_tokens: 60, max_reflection_tokens: 3, max_context_tokens: 128}",
            "train={steps: 1, tasks_per_step: 4, warmup_steps: 0}",
            f"run.dir={tmp_path / file.stem}",
        ]
        erl.train(erl.load_config("logs", settings))
    assert all(rows == trained[0] for rows in trained)
    assert {term for term, *_ in trained[0]} == {"keep", "distill"}
    kept = [[tiny.WORDS[ids[at]] for at in positions] for term, ids, positions, _ in trained[0] if term == "keep"]
    assert sorted(kept) == [["b", "<end>"], ["c", "<end>"]]
