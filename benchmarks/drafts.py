"""What drafted tokens would save in decoding, counted on a run's stored replies."""

import argparse
import itertools

import erl

LONGEST_MATCH = 6


class Seen:
    """What last followed each short run of tokens, in any reply so far."""

    def __init__(self):
        self.next = {}

    def add(self, reply, start, stop):
        for place, width in itertools.product(range(start, stop), range(1, LONGEST_MATCH + 1)):
            if width <= place:
                self.next[reply[place - width : place]] = reply[place]

    def draft(self, tokens, most, shortest_match):
        draft = ()
        while len(draft) < most:
            endings = ((tokens + draft)[-width:] for width in range(LONGEST_MATCH, shortest_match - 1, -1))
            token = next((self.next[ending] for ending in endings if ending in self.next), None)
            if token is None:
                break
            draft += (token,)
        return draft


def decode(steps, most, shortest_match, few_rows):
    """Passes, computed tokens, drafted tokens and accepted ones. Only passes with few rows get drafts."""
    seen = Seen()
    passes = computed = drafted = accepted = 0
    for replies in steps:
        done = dict.fromkeys(replies, 1)  # the first token comes with the prompt
        while running := [reply for reply, count in done.items() if count < len(reply[1])]:
            passes += 1
            room = most if len(running) <= few_rows else 0
            drafts = [seen.draft(ids[: done[task, ids]], room, shortest_match) for task, ids in running]
            rows = set()
            for (task, ids), draft in zip(running, drafts, strict=True):
                start = done[task, ids]
                right = next(n for n in range(len(draft), -1, -1) if ids[start : start + n] == draft[:n])
                rows |= {(task, ids[:start] + draft[:n]) for n in range(len(draft) + 1)}
                done[task, ids] = min(len(ids), start + right + 1)
                seen.add(ids, start, done[task, ids])
                drafted += len(draft)
                accepted += right
            computed += len(rows)
    return passes, computed, drafted, accepted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of a run with one turn an attempt")
    parser.add_argument("--pass-cost", type=float, default=30, help="what a pass costs besides its tokens, in tokens")
    arguments = parser.parse_args()
    run = erl.Run(arguments.run)
    steps = [
        [(episode["task"], tuple(episode["first"]["turns"][0]["token_ids"])) for episode in run.episodes(step)]
        for step in (metrics["step"] for metrics in run.metrics)
        if step
    ]

    def cost(rule):
        passes, computed, _, _ = decode(steps, *rule)
        return passes * arguments.pass_cost + computed

    best = min(itertools.product((1, 2, 4, 8), (1, 2, 3), (4, 8, 16, 32)), key=cost)
    _, _, drafted, accepted = decode(steps, *best)
    print("The best rule drafts up to {} tokens after a match of {}, in passes of up to {} rows.".format(*best))
    print(f"{accepted / drafted:.0%} of them are accepted, and decoding costs {cost(best) / cost((0, 1, 0)):.0%}.")


if __name__ == "__main__":
    main()
