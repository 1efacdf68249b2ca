"""A program on a pseudo-terminal, and what a person would see there."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from tests import needs

_PATIENCE = 120  # seconds; only a test that is going to fail waits that long
_PIECES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b[D78]|\r|\n|[^\x1b\r\n]+")


class Terminal:
    """Runs `command` in the foreground of a terminal of its own. `streams` send any of the three elsewhere."""

    def __init__(self, command, cwd=needs.ROOT, variables=None, **streams):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 160, 0, 0))
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            list(map(str, command)),
            **{"stdin": theirs, "stdout": theirs, "stderr": theirs} | streams,
            cwd=cwd,
            env=inherited | {"TERM": "xterm", "PYTHONUTF8": "1"} | (variables or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(theirs, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self._raw = b""
        self._lines = [""]
        self._row = 0
        self._column = 0
        self._saved = (0, 0)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    @property
    def raw(self):
        return self._raw.decode(errors="replace")

    @property
    def seen(self):
        return "\n".join(line.rstrip() for line in self._lines).rstrip("\n")

    def read(self, patience=_PATIENCE):
        """Takes in the next output. False once the program has closed the terminal."""
        assert select.select([self._ours], [], [], patience)[0], f"The terminal stands still at:\n{self.seen}"
        try:
            chunk = os.read(self._ours, 65536)
        except OSError:  # how a terminal says that its last writer has gone
            return False
        self._raw += chunk
        self._unread += chunk
        # An escape sequence or a character may be split between two reads.
        whole = re.sub(rb"\x1b(\[[0-9;?]*)?\Z|[\x80-\xff]+\Z", b"", self._unread)
        self._unread = self._unread[len(whole) :]
        for piece in _PIECES.findall(whole.decode(errors="replace")):
            self._obey(piece)
        return True

    def wait_for(self, pattern):
        while not re.search(pattern, self.seen):
            assert self.read(), f"{pattern!r} never showed. The terminal ended with:\n{self.seen}"

    def type(self, text):
        os.write(self._ours, text.encode())

    def finish(self):
        """The exit status."""
        while self.read():
            pass
        return self.process.wait()

    def hang_up(self):
        if self._ours is not None:
            os.close(self._ours)
            self._ours = None

    def _obey(self, piece):
        line = self._lines[self._row]
        if piece == "\r":
            self._column = 0
        elif piece in ("\n", "\x1bD"):
            self._row += 1
            self._lines += [""] * (self._row + 1 - len(self._lines))
        elif piece == "\x1b[A":
            self._row = max(self._row - 1, 0)
        elif piece == "\x1b7":
            self._saved = (self._row, self._column)
        elif piece == "\x1b8":
            self._row, self._column = self._saved
        elif piece == "\x1b[K":
            self._lines[self._row] = line[: self._column]
        elif piece == "\x1b[J":
            self._lines[self._row :] = [line[: self._column]]
        elif not piece.startswith("\x1b"):
            end = self._column + len(piece)
            self._lines[self._row] = line[: self._column].ljust(self._column) + piece + line[end:]
            self._column = end
