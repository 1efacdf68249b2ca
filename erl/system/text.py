"""Reading the text files that users supply, and showing text that nobody vouches for."""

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
from erl.system.progress import report_progress

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 16 << 20
_BLOCK = 1 << 20
_QUICK_BYTES = 32 << 20  # read too soon for a word on progress
_ASCII = bytes(range(1, 128))  # without NUL, which UTF-16 is full of
# What editors and spreadsheets save. Among all that chardet knows, a rare one can win on a few accented letters.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp866", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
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
            encoding = _encoding(path, _sample(path, raw, max_bytes))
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


def _sample(path: Path, raw: IO[bytes], max_bytes: int) -> bytes:
    """The stretch where the file leaves ASCII, which may be far down. On the way, its unpacked size is checked."""
    sample = b""
    while block := raw.read(_BLOCK):
        check_size(path, raw.tell(), max_bytes)
        if raw.tell() > _QUICK_BYTES:
            report_progress(f"opening {path.name} (MB)", raw.tell() >> 20)
        if sample:
            sample += block[: _BLOCK - len(sample)]
        elif b"\0" in block or not block.isascii():
            plain = len(block) - len(block.lstrip(_ASCII))
            sample = block[plain - plain % 4 :]  # a character of UTF-32 is not split
    return sample


def _encoding(path: Path, sample: bytes) -> str:
    import chardet

    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise InputError(f"{path} holds NUL or control bytes, so it is damaged or not text. Save it as UTF-8 text.")
    if not encoding.startswith("utf"):
        words = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", sample[:4096].decode(encoding, errors="replace"))
        warn_once(
            f"{path} is not UTF-8. It is read as {encoding}, which gives {' '.join(words[:3])!r}. "
            "If that is wrong, save it as UTF-8."
        )
    return encoding
