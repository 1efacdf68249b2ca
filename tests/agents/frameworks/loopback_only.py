"""Refuses, and notes, every look-up and connection beyond loopback. Frameworks would swallow the refusal alone."""

import sys

_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_LOOK_UPS = {"socket.getaddrinfo", "socket.gethostbyname"}
_LOCAL = {None, "127.0.0.1", "::1", "localhost"}


def install(log):
    def check(event, arguments):
        if event in _LOOK_UPS:
            host = arguments[0]
        elif event in _SENDS and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if (host.decode() if isinstance(host, bytes) else host) not in _LOCAL:
            with open(log, "a") as file:
                print(event, host, file=file)
            raise PermissionError(f"{host} is beyond loopback")

    sys.addaudithook(check)
