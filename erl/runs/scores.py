"""Which of a run's scores may be compared, and what is known of the tasks behind them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from erl import migrations
from erl.config.paths import Move
from erl.config.schema import Config

DIGEST = "eval/digest"  # equal for evaluations that may be compared
TRAINED_ON = "eval/trained_on"  # evaluation tasks that are in the training data; None where that cannot be known

Record = Mapping[str, Any]


def comparable(metrics: Sequence[Record], digest: int | None = None) -> list[Record]:
    """The evaluations with this digest, or else with that of the latest."""
    scored = [record for record in metrics if record.get("eval/success") is not None]
    digests = [each for each in (*(record.get(DIGEST) for record in scored), digest) if each is not None]
    if not digests:
        return scored
    return [each for each in scored if each.get(DIGEST, migrations.digest_if_unstored(each, digests[0])) == digests[-1]]


def success_by_step(metrics: Sequence[Record], digest: int | None = None) -> dict[int, float]:
    """`eval/success` of the `comparable` evaluations."""
    return {record["step"]: record["eval/success"] for record in comparable(metrics, digest)}


def best_is_comparable(best: Record, metrics: Sequence[Record], digest: int | None = None) -> bool:
    """`best` is the entry of best/ in run.json. Its step may be past the metrics, if the run was killed."""
    scored = comparable(metrics, digest)
    if "digest" not in best:
        return migrations.best_without_digest_is_among(best, scored)
    if digest is None and scored:
        digest = scored[-1].get(DIGEST)
    return digest in (None, best["digest"])


def marked_if_changed(metrics: Sequence[Record], stored: Config, given: Config) -> list[Record]:
    """The metrics of a run that goes on under `given`. With no digest, only settings can say that the tasks differ."""
    if Move(stored.run.dir, given.run.dir).is_same(_evaluation_settings(stored), _evaluation_settings(given)):
        return list(metrics)
    return migrations.with_unknown_digests(metrics)


def _evaluation_settings(config: Config) -> list[Any]:
    files = [source.eval for source in config.env.sources.values()]
    return [files, config.eval.tasks, config.eval.temperature, config.eval.top_p, config.eval.top_k]
