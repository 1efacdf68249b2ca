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


def time_span(seconds: float) -> str:
    """With its units, where `duration` is a clock's face."""
    if seconds < 99.95:
        return f"{seconds:.3g} s"
    if round(seconds) < 3600:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    return "{} h {} min".format(*divmod(round(seconds / 60), 60))


def count(value: float) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.0f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def one_line(text: str, width: int) -> str:
    """Safe for a terminal, and at most `width` characters."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def shortened(text: str, limit: int) -> str:
    """The text, or about `limit` characters from its two ends."""
    if len(text) <= limit + 40:  # the note itself takes as many
        return text
    return cut_middle(text, limit, "\n[… {count:,} characters left out …]\n")
