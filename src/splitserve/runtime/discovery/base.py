"""The two sides of a meeting place, and the `--join` URL that names one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import urlsplit

from splitserve.spec.errors import ConfigError
from splitserve.spec.peers import Address

_DEFAULT_PORTS = {"http": 80, "https": 443, "etcd": 2379}


@dataclass(frozen=True)
class JoinUrl:
    scheme: str
    address: Address
    path: str  # for etcd, a prefix that keeps clusters apart

    @classmethod
    def parse(cls, text: str, schemes: tuple[str, ...] = tuple(_DEFAULT_PORTS)) -> "JoinUrl":
        try:
            url = urlsplit(text.strip())
            if url.scheme in schemes and url.hostname and not url.username and url.port != 0:
                url.hostname.encode("idna")
                address = Address(url.hostname, url.port or _DEFAULT_PORTS[url.scheme])
                return cls(url.scheme, address, url.path.rstrip("/"))
        except ValueError:
            pass
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes if scheme != "https")
        raise ConfigError(f"--join is {forms}, not {text!r}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"


class InstanceBoard(Protocol):
    """Notices are sealed bytes. Each call has a deadline, and raises `PeerError` if it fails."""

    async def post(self, announcement: bytes) -> list[bytes]:
        """Put up or renew our notice, and return the terms of each router. Called every second."""

    async def close(self) -> None:
        """Take our notice down, if that can be done quickly."""


class RouterBoard(Protocol):
    async def follow(self, terms: Callable[[], bytes], on_notice: Callable[[bytes], None]) -> None:
        """Until cancelled, keep our terms posted, and pass on every instance's notice.

        Each is passed on when it appears and then every second, since an instance that was given
        up may have come back. That goes on, from what was last seen, while the board is down.
        """

    async def connect(self) -> None:
        """Raises `PeerError` if the board can't be reached now."""

    async def close(self) -> None: ...
