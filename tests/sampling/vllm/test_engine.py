import subprocess
import sys

from erl.runs.history import read_metrics
from tests import needs, tiny

pytestmark = needs.package("vllm")


def test_after_each_sync_it_draws_from_the_learners_weights_tied_or_merged():
    result = subprocess.run(
        [sys.executable, "-m", "tests.sampling.vllm.with_vllm", "llama"], cwd=needs.ROOT, capture_output=True, text=True
    )
    assert "synced 2" in result.stdout, result.stderr[-4000:]


@needs.package("deepspeed")
def test_a_tiny_model_learns_through_vllm_and_deepspeed(settings_for, tmp_path):
    tiny.run("erl-train", *settings_for(*tiny.LEARN, "sampler={backend: vllm, cache_gb: 0.1}", "train.zero_stage=2"))
    first, *steps = read_metrics(tmp_path / "run")
    assert first["eval/success"] < 0.12 < 0.8 < steps[-1]["eval/success"]
    assert max(step["sampler/mismatch"] for step in steps) < 1e-4
