import subprocess
import sys

from tests import needs

# Two ranks, for each choice of those that meet a fault. The other is then waiting in the middle of a pass.
RANKS = """
import contextlib, datetime, os, sys
import torch
import torch.distributed as dist
from erl.errors import RunError
from erl.system.processes.ranks import Ranks
from erl.training import stopping

stopping._PATIENCE = datetime.timedelta(seconds=8)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def work(rank, failing):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/{failing}", rank=rank, world_size=2)
    dist.barrier()
    agreed = stopping.Agreement(Ranks(rank, 2, torch.device("cpu")))
    if str(rank) in failing:
        os.write(1, f"{failing}:{agreed.all_have_stopped(RunError())}\\n".encode())
    with contextlib.suppress(RuntimeError):
        if len(failing) == 2 or str(rank) not in failing:
            dist.all_reduce(torch.zeros(1))
    os._exit(0)


children = [os.fork() or work(rank, failing) for failing in ("0", "1", "01") for rank in (0, 1)]
for child in children:
    os.waitpid(child, 0)
"""


def test_ranks_agree_to_save_only_if_all_have_met_a_fault_and_none_waits_for_ever(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", RANKS, tmp_path], cwd=needs.ROOT, capture_output=True, text=True, timeout=300
    )
    assert sorted(result.stdout.split()) == ["01:True", "01:True", "0:False", "1:False"], result.stderr[-2000:]
