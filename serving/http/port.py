"""The server's socket, which is bound before the artifact loads and listens only afterwards."""

from __future__ import annotations

import ipaddress
import socket

from tensorsmith.errors import InputError

BACKLOG = 4096


class Port:
    def __init__(self, host: str, port: int) -> None:
        self._asked = f"{host}:{port}"
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            # Clients that are given a name such as localhost all try its IPv4 address.
            family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            self.socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        except (OSError, UnicodeError) as error:
            raise self._unusable(error) from None
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except OSError as error:
            self.socket.close()
            raise self._unusable(error) from None
        host, port = self.socket.getsockname()[:2]
        self.loopback = ipaddress.ip_address(host).is_loopback
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def listen(self) -> None:
        try:
            self.socket.listen(BACKLOG)
        except OSError as error:
            raise self._unusable(error) from None

    def close(self) -> None:
        self.socket.close()

    def _unusable(self, error: Exception) -> InputError:
        cause = getattr(error, "strerror", None) or error
        return InputError(f"cannot listen on {self._asked}: {cause}. Choose another --host or --port")
