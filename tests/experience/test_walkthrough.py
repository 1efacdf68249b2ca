import re

import transformers

from erl.agents.agent import Actor
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.collection.collector import Collector
from erl.collection.feed import Feed
from erl.collection.groups import TaskGroups
from erl.collection.schedule import Schedule
from erl.config.schema import SourceConfig
from erl.credit.rows import first_attempt_tokens
from erl.credit.terms import assign_credit, make_rows
from erl.envs.runtime.pool import EnvPool
from erl.experience.episode import Experience
from erl.experience.memory import Memory
from erl.experience.prompts import Prompts
from tests import made, needs
from tests.experience.test_episode import TASK, LockSuite, Scripted


def test_the_worked_episodes_ids_and_weights_are_what_the_code_gives():
    chat = Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    config = made.config("rollout.group_size=2")
    sampler = Scripted(chat.tokenizer, ["knock", "push", "Say the magic words.", "open sesame"])
    agent = EnvAgent(EnvPool({"lock": LockSuite("lock", SourceConfig(max_turns=2), "env", 0)}))
    experience = Experience(
        Actor.for_training(sampler, chat, 2000, config.rollout), agent, Prompts(config.algorithm), config
    )
    with Collector(made.ALONE, concurrency=1) as collector:
        feed = Feed(Schedule({"lock": [TASK]}, {}, 1, 0), TaskGroups(experience), collector, config)
        episodes = feed.episodes(1, Memory())
    samples = assign_credit(episodes, make_rows(episodes, config, 2000), config)

    page = (needs.ROOT / "docs" / "concepts.md").read_text()
    assert " ".join(re.findall(r"`([\d ]+)` \| (?:yes|no) ", page)) == " ".join(map(str, samples[0].ids))
    assert re.findall(r"\| `(\w+)` \| [\w ]+ \| `([\d ]+)` \| (\S+) \|", page) == [
        (row.term, " ".join(str(row.ids[position]) for position in row.positions), f"{row.advantages[0]:.3f}")
        for row in samples
    ]
    assert f"sampled, here {first_attempt_tokens(episodes)}." in page
