import random

import transformers

from erl.chat.chat import Chat
from erl.demo.warm_start import WordEncoder, reflecting, retrying, save_tiny_model
from erl.planning.demo_architecture import ARCHITECTURE, WORDS
from erl.sft.demonstrations import encode


def test_the_demo_is_taught_the_ids_that_its_template_gives(tmp_path):
    save_tiny_model(tmp_path, WORDS, ARCHITECTURE, seed=0)
    chat = Chat(transformers.AutoTokenizer.from_pretrained(tmp_path))
    rng = random.Random(0)
    for facts in range(7):
        for demonstration in (retrying(rng, 6, facts, only_known=False, slips=0.3), reflecting(rng, facts + 1)):
            quick = WordEncoder(chat).attempt(demonstration).calls
            rendered = encode(demonstration, chat, 1024).calls
            assert quick
            assert [(c.added_ids, c.completion) for c in quick] == [(c.added_ids, c.completion) for c in rendered]
