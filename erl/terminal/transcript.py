"""A stored episode, for the terminal."""

from __future__ import annotations

from rich.table import Table
from rich.text import Text

from erl.report.analysis.wording import one_line
from erl.runs.episodes import Stored, answer_of, lesson_of, message_text, rounds_of, tool_call_text
from erl.terminal.screen import grid, print_plainly

_SHOWN_TURNS = 8
_SHOWN_HISTORY = 4  # messages, the latest
_CUTS = {"thought": "cut off while thinking", "text": "cut off"}


def show_episode(episode: Stored) -> None:
    """Print the first attempt and its feedback, and then each lesson and its retry."""
    rows = grid(2)
    rows.add_row("task", one_line(str(episode["task"]), 200))
    _add_attempt(rows, "first attempt", episode["first"])
    _add_feedback(rows, episode["first"])
    rounds = rounds_of(episode)
    for number, round_ in enumerate(rounds, 1):
        _add_lesson(rows, round_)
        retry = round_.get("second")
        if retry is not None:
            _add_attempt(rows, f"retry {number}" if len(rounds) > 1 else "retry", retry)
            if number < len(rounds):
                _add_feedback(rows, retry)
    print_plainly(lambda _: rows)


def _add_feedback(rows: Table, attempt: Stored) -> None:
    if attempt.get("feedback"):
        rows.add_row("feedback", _text(attempt["feedback"], 400))


def _add_lesson(rows: Table, round_: Stored) -> None:
    lesson = lesson_of(round_)
    if lesson:
        rows.add_row("recalled" if round_.get("recalled") else "lesson", _text(lesson, 600, "italic yellow"))
    elif round_.get("reflection"):
        reflection = round_["reflection"]
        rows.add_row("no lesson in", _text(reflection["text"], 600, "italic yellow"))


def _add_attempt(rows: Table, label: str, attempt: Stored) -> None:
    verdict = ("succeeded", "green") if attempt["success"] else ("failed", "red")
    figures = {"reward": attempt["reward"], **attempt.get("metrics", {})}
    listed = "".join(f", {one_line(name, 40)} {value:g}" for name, value in figures.items())
    rows.add_row(label, Text.assemble(verdict, listed, no_wrap=False))
    history = attempt.get("history", [])
    if len(history) > _SHOWN_HISTORY:
        rows.add_row("", Text(f"({len(history) - _SHOWN_HISTORY} earlier messages)", "dim"))
    for message in history[-_SHOWN_HISTORY:]:
        rows.add_row("", _text(f"{message['role']}: {message_text(message)}", 160, "dim"))
    rows.add_row("", _text(attempt["observation"], 160, "dim"))

    turns = attempt["turns"]
    chats = [turn.get("row", 0) for turn in turns]
    lines = [_turn(turn, index > 0 and chats[index] != chats[index - 1]) for index, turn in enumerate(turns)]
    if len(lines) > _SHOWN_TURNS + 1:
        lines[_SHOWN_TURNS // 2 : -_SHOWN_TURNS // 2] = [Text(f"({len(turns) - _SHOWN_TURNS} more turns)", "dim")]
    for line in lines:
        rows.add_row("", line)


def _turn(turn: Stored, changes_context: bool) -> Text:
    line = Text(no_wrap=False)
    if changes_context:
        line.append(f"(context {turn.get('row', 0) + 1})\n", "dim")
    if turn.get("reasoning"):
        line.append(f"thinks: {one_line(turn['reasoning'], 120)}\n", "dim italic")
    calls = [one_line(tool_call_text(call), 80) for call in turn.get("tool_calls", ())]
    line.append(" ".join(filter(None, [">", one_line(answer_of(turn), 80), *calls])), "bold")
    if turn.get("replayed"):
        line.append(" (replayed)", "dim")
    if turn.get("cut") in _CUTS and len(turn["token_ids"]) > 1:  # a limit of one token is meant to be reached
        line.append(f" ({_CUTS[turn['cut']]})", "red")
    line.append(f"  {one_line(turn['observation'], 120)}", "dim")
    return line


def _text(text: str, width: int, style: str = "") -> Text:
    return Text(one_line(text, width), style, no_wrap=False)
