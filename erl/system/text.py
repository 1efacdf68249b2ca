"""Reading the text files that users supply, and showing text that nobody vouches for."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from erl.errors import InputError, warn_once
from erl.system.progress import report_progress

MAX_TEXT_BYTES = 16 << 20
_BLOCK = 1 << 20
_QUICK_BYTES = 32 << 20  # read too soon for a word on progress
# What editors and spreadsheets save. Among all that chardet knows, a rare one can win on a few accented letters.
_ENCODINGS = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class NamedEncoding(NamedTuple):
    """The setting that says how to read a file that is not Unicode."""

    key: str
    name: str | None


def read_text(path: Path, encoding: NamedEncoding | None = None) -> str:
    """A small file's text with newlines as line ends and no byte-order mark."""
    with open_text(path, MAX_TEXT_BYTES, encoding) as file:
        return file.read()


@contextlib.contextmanager
def open_text(path: Path, max_bytes: int, encoding: NamedEncoding | None = None) -> Iterator[IO[str]]:
    """The file as text, whatever its encoding and line ends. A name that ends in .gz is unpacked."""
    try:
        with _open_bytes(path, max_bytes) as raw:
            is_named = bool(encoding and encoding.name)
            name = _unicode_form(path, raw, max_bytes, strict=is_named) or _other_encoding(path, raw, encoding)
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding=name) as text:
                yield text
    except UnicodeError as error:
        named = f", or is not in {encoding.key}={encoding.name}" if encoding and encoding.name else ""
        raise InputError(f"{path}: the file is damaged, or mixes encodings{named}. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}.") from error


def check_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{path} holds more than {max_bytes >> 20:,} MiB, the limit for such a file.")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def cut_middle(text: str, keep: int, gap: str) -> str:
    """The text, or `keep` characters from its two ends around `gap`, in which `{count}` is the number left out."""
    if len(text) <= keep:
        return text
    half = keep // 2
    return text[:half] + gap.format(count=len(text) - 2 * half) + text[len(text) - half :]


def _open_bytes(path: Path, max_bytes: int) -> Any:
    check_size(path, path.stat().st_size, max_bytes)
    if path.is_file():
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")
    with path.open("rb") as pipe:  # such as a shell's <(...), which can be read only once
        content = pipe.read(MAX_TEXT_BYTES + 1)
    check_size(path, len(content), MAX_TEXT_BYTES)
    return io.BytesIO(content)


def _unicode_form(path: Path, raw: IO[bytes], max_bytes: int, *, strict: bool) -> str | None:
    """UTF-16 or UTF-32 if the file begins so, or UTF-8 if all of it is. On the way, its unpacked size is checked.

    Unless `strict`, half a character at the end is taken for UTF-8 that was cut short, and for no other encoding.
    """
    form: str | None = json.detect_encoding(raw.read(4))
    raw.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    while block := raw.read(_BLOCK):
        check_size(path, raw.tell(), max_bytes)
        if raw.tell() > _QUICK_BYTES:
            report_progress(f"opening {path.name} (MB)", raw.tell() >> 20)
        try:
            decoder.decode(block)
        except UnicodeDecodeError:
            form = None if form == "utf-8" else form
    unfinished, _ = decoder.getstate()
    return None if strict and unfinished and form == "utf-8" else form


def _other_encoding(path: Path, raw: IO[bytes], encoding: NamedEncoding | None) -> str:
    """The one that the user names, or else the one that chardet is sure of."""
    import chardet

    if encoding and encoding.name:
        try:
            "".encode(encoding.name)
        except LookupError:
            raise InputError(f"{encoding.key}: {encoding.name!r} is no encoding, as cp1252 or gb18030 is.") from None
        return encoding.name
    raw.seek(0)
    # Only these lines tell encodings apart. Given the others, chardet is sure of cp1252 for any file in English.
    lines = list(itertools.islice(itertools.filterfalse(bytes.isascii, iter(lambda: raw.readline(_BLOCK), b"")), 100))
    if any(line.decode(errors="ignore").encode() == line for line in lines):
        raise UnicodeError("some lines are UTF-8")
    content = b"".join(lines)
    guesses = chardet.detect_all(content, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False)
    name = guesses[0]["encoding"]
    if name is None:
        raise InputError(f"{path} holds NUL or control bytes, so it is damaged or not text. Save it as UTF-8 text.")
    confidence = guesses[0]["confidence"]
    close = [str(guess["encoding"]) for guess in guesses if guess["confidence"] >= 0.8 * confidence]
    # A few letters never make it confident. They will do if its best guesses all read them as Excel writes them.
    as_excel = all(content.decode(each, "replace") == content.decode("cp1252", "replace") for each in close)
    words = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", content[:4096].decode(name, "replace"))
    reading = f"{path} is not UTF-8. Read as {name}, it has {' '.join(words[:3])!r}"
    way_out = f"save it as UTF-8, or name its encoding in {encoding.key}" if encoding else "save it as UTF-8"
    if confidence < chardet.MINIMUM_THRESHOLD and not as_excel:
        raise InputError(f"{reading}, but that is only a guess. To go on, {way_out}.")
    warn_once(f"{reading}. If that is wrong, {way_out}.")
    return name
