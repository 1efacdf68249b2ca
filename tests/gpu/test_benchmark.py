import os
import re
import subprocess
import sys

from tests import needs
from tests.gpu.card import not_on_the_stand_in


@not_on_the_stand_in
@needs.package("trl")
def test_the_gpu_benchmark_runs_at_its_tiny_size():
    command = [sys.executable, needs.ROOT / "benchmarks" / "gpu.py", "--tiny", "--sampler", "transformers"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr[-4000:]
    assert float(re.search(r"([\d.e-]+) TFLOP/s", result.stdout)[1]) > 0
    assert float(re.search(r"([\d.]+) times as fast as TRL", result.stdout)[1]) > 0
