"""A real Jupyter kernel, whose event loop is already running."""

import pytest

import erl
from tests import needs

pytestmark = needs.package("ipykernel")

CLASS = """
import erl, time

class Slow(erl.Env):
    def reset(self, task):
        return erl.Start("echo", task["word"])

    async def step(self, text):
        return erl.Step(reward=len(text) / 50, done=True)
"""
TRAIN = """
settings = {{
    "model.name": {model!r},
    "env": {{"name": Slow, "train": [{{"word": "sun"}}], "run_in": "process", "workers": 1}},
    "rollout": {{"max_turn_tokens": 2, "max_reflection_tokens": 2, "max_context_tokens": 128}},
    "algorithm.prompts": "bare",
    "train": {{"steps": {steps}, "tasks_per_step": 1}},
    "eval.every": 0,
    "run": {{"dir": {folder!r}, "callbacks": [lambda finished: time.sleep(1.2)]}},
}}
erl.train(erl.load_config(None, settings));
"""


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Gives what a cell printed, and each picture that it showed."""
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=needs.ROOT)
    client = manager.client()
    client.start_channels()

    def run_cell(code):
        contents = []
        reply = client.execute_interactive(code, output_hook=lambda each: contents.append(each["content"]), timeout=600)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        pictures = [content["data"]["text/plain"] for content in contents if "data" in content]
        return "".join(content.get("text", "") for content in contents), pictures

    try:
        client.wait_for_ready(timeout=120)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cells_class_trains_in_a_worker_with_moving_progress_and_resumes_when_run_again(run_cell, model, tmp_path):
    def train(steps):
        return run_cell(TRAIN.format(model=model, steps=steps, folder=str(tmp_path / "run")))

    run_cell(CLASS)
    printed, pictures = train(1)
    assert any("loading PyTorch" in picture for picture in pictures)
    assert any("step 1/1" in picture and "first attempts" in picture for picture in pictures)
    assert pictures[-1] == ""
    assert printed.count("step 1/1") == 1

    run_cell(f"\n\n{CLASS}")
    printed, _ = train(2)
    assert "Resuming" in printed
    assert "Edited" not in printed

    run_cell(CLASS.replace("/ 50", "* 0 - 1"))
    printed, _ = train(3)
    assert "warning: Edited since the last start: <python>:Slow of env.name" in printed
    assert [step["reward/first"] < 0 for step in erl.Run(tmp_path / "run").metrics] == [False, False, True]
