"""Reading the text files that users supply, and showing text that nobody vouches for."""

import codecs
import contextlib
import functools
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from erl.errors import InputError

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 16 << 20
_BLOCK = 1 << 20
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path) -> str:
    """A small file's text with newlines as line ends and no byte-order mark."""
    with open_text(path, MAX_TEXT_BYTES) as file:
        return file.read()


@contextlib.contextmanager
def open_text(path: Path, max_bytes: int) -> Iterator[IO[str]]:
    """The file as text, whatever its encoding and line ends. A name that ends in .gz is unpacked."""
    try:
        with _open_bytes(path, max_bytes) as raw:
            encoding = _encoding(path, raw, max_bytes)
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding=encoding) as text:
                yield text
    except UnicodeError as error:
        raise InputError(f"{path}: the file is damaged, or mixes encodings. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}.") from error


def check_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{path} holds more than {max_bytes >> 20:,} MiB, the limit for such a file.")


@functools.cache
def warn_once(message: str) -> None:
    """For remarks on a file, which one command may read several times."""
    log.warning(message)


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


def _encoding(path: Path, raw: IO[bytes], max_bytes: int) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    utf8_above = False
    while block := raw.read(_BLOCK):
        check_size(path, raw.tell(), max_bytes)
        if b"\0" in block:  # UTF-16 without a byte-order mark can pass for UTF-8
            return _other_encoding(path, block)
        try:
            utf8_above |= not decoder.decode(block, final=len(block) < _BLOCK).isascii()
        except UnicodeDecodeError as error:
            if not utf8_above and error.object[: error.start].rpartition(b"\n")[0].isascii():
                return _other_encoding(path, block)
            raw.seek(0)
            line = next(
                number for number, content in enumerate(raw, 1) if content.decode(errors="ignore").encode() != content
            )
            raise InputError(
                f"{path}, line {line}: this line is not UTF-8, but lines above it are. Save it all as UTF-8."
            ) from error
    return "utf-8-sig"


def _other_encoding(path: Path, sample: bytes) -> str:
    import charset_normalizer

    wide = None if b"\0" in sample else ["utf_16_be", "utf_16_le"]  # any even number of bytes can pass for these
    matches = charset_normalizer.from_bytes(sample, cp_exclusion=wide, preemptive_behaviour=False)
    best = matches.best()
    if best is None or "\0" in str(best):
        cause = "holds NUL bytes, so it is damaged or not text" if wide is None else "is in no known encoding"
        raise InputError(f"{path} {cause}. Save it as UTF-8 text.")
    if best.encoding.startswith("utf"):
        return best.encoding
    # A few accented letters fit many code pages equally well, and Windows' western one is by far the commonest.
    western = [match for match in matches if "cp1252" in match.could_be_from_charset]
    encoding = "cp1252" if western else best.encoding
    if encoding == "cp1252" and not sample.decode(errors="ignore").isascii():  # it holds UTF-8 as well
        raise UnicodeError
    words = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", sample.decode(encoding))
    warn_once(
        f"{path} is not UTF-8. It is read as {encoding}, which gives {' '.join(words[:3])!r}. "
        "If that is wrong, save it as UTF-8."
    )
    return encoding
