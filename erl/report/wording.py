"""Numbers and long texts, put as a reader wants them."""

from erl.system.text import cut_middle, printable


def percent(share: float) -> str:
    """A share that is not quite none, or not quite all, does not read as such."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def one_line(text: str, width: int) -> str:
    """Safe for a terminal, and at most `width` characters."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def shortened(text: str, limit: int) -> str:
    """The text, or about `limit` characters from its two ends."""
    if len(text) <= limit + 40:  # the note itself takes as many
        return text
    return cut_middle(text, limit, "\n[… {count:,} characters left out …]\n")
