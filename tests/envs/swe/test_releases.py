import hashlib
import sys

from erl.envs.swe.releases import rebuild


def test_a_task_is_looked_for_where_the_first_release_cached_it(tmp_path, monkeypatch):
    monkeypatch.setenv("ERL_CACHE", str(tmp_path))
    python = hashlib.sha256(f"{sys.base_prefix} {sys.version}".encode()).hexdigest()[:8]
    root = tmp_path / "swe" / f"v1-{python}"
    for name in ("venv-built", "getmoto__moto-7365"):
        (root / name).mkdir(parents=True)
    assert rebuild("getmoto__moto-7365") == root / "getmoto__moto-7365"
    assert not (root / "venv").exists()
