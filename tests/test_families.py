"""Every family, trained in every way. A covering sample runs by default, and all of it with ERL_ALL_FAMILIES=1."""

import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from pytest import approx

from erl.runs.history import read_metrics
from erl.system.processes.launch import launch
from tests import family_runs, made, naive, needs, tiny
from tests.families import FAMILIES

CELLS = [
    (family, way)
    for family in FAMILIES
    for way in (family.ways if os.environ.get("ERL_ALL_FAMILIES") else family.sampled)
]
TOWERS = ("vision", "visual", "multi_modal_projector")
VLLM_ON_A_CPU = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TORCHDYNAMO_DISABLE": "1",
}


def parameter(family, way):
    packages = {"zero3": ["deepspeed"], "vllm": ["vllm", "torchvision"] if family.torchvision else ["vllm"]}
    marks = [needs.package(name) for name in packages.get(way, ())]
    return pytest.param(family, way, id=f"{family.name}-{way}", marks=marks)


class Runs:
    """Makes each run when it is first asked for. Those that need processes of their own are made together."""

    def __init__(self, folder, cells):
        self.folder = folder
        self.cells = cells
        for family in {family.name: family for family, _ in cells}.values():
            tiny.save(folder / family.name / "start", family.kind, **family.sizes)
            tiny.task_file(folder / family.name)

    def alone(self, family, way):
        return family_runs.train(self.folder, family, way, *(family_runs.adapter(family) if way == "lora" else ()))

    def _arguments(self, way):
        return [way, str(self.folder), *(family.name for family, wanted in self.cells if wanted == way)]

    @functools.cached_property
    def two_ranks_status(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(needs.ROOT), prepend=os.pathsep)
            return launch("tests.family_runs", self._arguments("zero3"), 2)

    @functools.cached_property
    def vllm_status(self):
        command = [sys.executable, "-m", "tests.family_runs", *self._arguments("vllm")]
        return subprocess.run(command, cwd=needs.ROOT, env=os.environ | VLLM_ON_A_CPU).returncode


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    own = [item for item in request.session.items if item.module is request.module]
    chosen = [item.callspec.params for item in own if "runs" in item.fixturenames]
    return Runs(tmp_path_factory.mktemp("families"), [(each["family"], each["way"]) for each in chosen])


def load(folder):
    """As a user would, with nothing of erl."""
    config = transformers.AutoConfig.from_pretrained(folder)
    (name,) = config.architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:06d}"


def assert_sound(run, *overrides, mismatch=1e-4):
    start = run.parent / "start"
    assert [(step["sampler/mismatch"] < mismatch, step["updates/done"]) for step in read_metrics(run)] == [
        (True, 1)
    ] * 2

    before = made.learner(str(start), *overrides, moments=False).optimizers["policy"]
    after = made.learner(str(start), *overrides, checkpoint=checkpoint(run, 2), moments=False)
    trained = after.optimizers["policy"].trained
    assert [name for name, tensor in trained.items() if torch.equal(tensor, before.trained[name])] == []
    if not overrides:
        frozen = [name for name, _ in before.network.named_parameters() if name not in trained]
        assert [name for name in frozen if not any(tower in name for tower in TOWERS)] == []

    published = tiny.tensors(start)
    exported = tiny.tensors(run / "model")
    assert exported.keys() == published.keys()
    assert all(torch.equal(exported[name], published[name]) for name in published if any(t in name for t in TOWERS))
    plain = load(run / "model")
    assert type(plain) is type(load(start))
    samples = made.varied_samples()
    found = torch.cat([naive.logprobs(plain, each.ids, each.positions, each.temperature) for each in samples])
    assert found.tolist() == approx(np.concatenate(after.logprobs(samples)), abs=1e-4)


def first_moments(run):
    stored = tiny.tensors(checkpoint(run, 1), "policy")
    return {name: tensor for name, tensor in stored.items() if name.endswith(".exp_avg")}


def full(runs, family):
    assert_sound(runs.alone(family, "full"))


def lora(runs, family):
    run = runs.alone(family, "lora")
    assert_sound(run, *family_runs.adapter(family))
    published = tiny.tensors(run.parent / "start")
    changed = [name for name, tensor in tiny.tensors(run / "model").items() if not torch.equal(tensor, published[name])]
    assert any(".experts." in name for name in changed) == ("experts" in family.lora_note)


def zero3(runs, family):
    assert runs.two_ranks_status == 0
    for way, overrides in (("full", []), ("lora", family_runs.adapter(family))):
        run = runs.folder / family.name / f"zero3-{way}"
        assert_sound(run, *overrides)
        assert naive.gap(first_moments(run), first_moments(runs.alone(family, way))) < 1e-4


def vllm(runs, family):
    assert runs.vllm_status == 0
    home = runs.folder / family.name
    assert not (home / "failure").exists(), (home / "failure").read_text()
    tolerance = {"float32": 1e-4, "bfloat16": 0.1}[family.vllm_dtype]
    assert_sound(home / "vllm", mismatch=tolerance)
    gaps = []
    plain = load(home / "vllm" / "model")
    for prompt, ids, logprobs in json.loads((home / "vllm" / "served.json").read_text()):
        positions = range(len(prompt), len(prompt) + len(ids))
        gaps += (torch.tensor(logprobs) - naive.logprobs(plain, prompt + ids, positions, 0.7)).abs().tolist()
    assert np.mean(gaps) < tolerance


@pytest.mark.parametrize(("family", "way"), [parameter(*cell) for cell in CELLS])
def test_every_trained_parameter_moves_and_the_export_is_the_learner(runs, family, way):
    {"full": full, "lora": lora, "zero3": zero3, "vllm": vllm}[way](runs, family)


def test_the_models_page_is_current():
    printed = subprocess.run([sys.executable, "scripts/models_docs.py"], cwd=needs.ROOT, capture_output=True, text=True)
    assert printed.stdout == (needs.ROOT / "docs" / "models.md").read_text(), "run `make docs`"
