"""One lesson for each environment, frozen during a step."""

from collections.abc import Sequence

from erl.config.schema import AlgorithmConfig
from erl.types import Episode


def lessons_to_remember(episodes: Sequence[Episode], config: AlgorithmConfig) -> dict[str, str]:
    """For each source that had one, the lesson of the successful retry with the highest reward; the first on a tie."""
    best: dict[str, tuple[float, str]] = {}
    for episode in episodes if config.memory else ():
        reflection, source = episode.reflection, episode.task.source
        if reflection is None or reflection.lesson is None or episode.second is None or not episode.second.success:
            continue
        if not (config.leak_guard and reflection.leaked) and (
            source not in best or episode.second.reward > best[source][0]
        ):
            best[source] = (episode.second.reward, reflection.lesson)
    return {source: lesson for source, (_, lesson) in best.items()}
