"""Who is asking: a named token, a session made from one, or a trusted proxy's word."""

import hmac
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from starlette.requests import Request

from statewatch.config.settings import Address
from statewatch.core.errors import BadInput

SESSION_COOKIE = "statewatch_session"
SESSION_SECONDS = 8 * 3600
SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Person:
    name: str | None  # None for a reader on loopback who has not signed in
    approver: bool = False


@dataclass(frozen=True)
class AccessOptions:
    viewers: Sequence[str] = ()  # NAME=TOKEN; here and below, one item may hold several, by commas
    approvers: Sequence[str] = ()
    trusted_proxies: Sequence[str] = ()
    identity_header: str = "X-Forwarded-User"
    proxy_approvers: Sequence[str] = ()  # globs of identities
    anonymous: bool = False


class Access:
    def __init__(self, options: AccessOptions, listen: Address) -> None:
        self._tokens: dict[Person, bytes] = {}
        self._add_tokens(options.viewers, approver=False)
        self._add_tokens(options.approvers, approver=True)
        self._proxies = [_network(text) for text in _items(options.trusted_proxies)]
        self._header = options.identity_header
        self._proxy_approvers = [glob.casefold() for glob in _items(options.proxy_approvers)]
        self._anonymous = options.anonymous or not (self._tokens or self._proxies)
        if not re.fullmatch(r"[\w-]+", self._header, re.ASCII):
            raise BadInput("--identity-header must be a header's name, such as X-Forwarded-User.")
        if self._proxy_approvers and not self._proxies:
            raise BadInput("--proxy-approver needs --trusted-proxy, the proxy's address.")
        if self._anonymous and not listen.is_loopback:
            raise BadInput(
                f"{listen} is not loopback, so everyone must sign in. Give --viewer or --approver "
                "NAME=TOKEN, or --trusted-proxy ADDRESS, and leave out --anonymous."
            )

    @property
    def has_tokens(self) -> bool:
        return bool(self._tokens)

    def identify(self, request: Request) -> Person | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return (
            self._named_by_proxy(request)
            or self._in_session(request.cookies.get(SESSION_COOKIE, ""))
            or (self.holder_of(token) if scheme.lower() == "bearer" else None)
            # A page elsewhere that rebinds its own name to 127.0.0.1 still sends that name.
            or (Person(None) if self._anonymous and asks_for_loopback(request) else None)
        )

    def holder_of(self, token: str) -> Person | None:
        given = token.strip().encode(errors="replace")
        holders = [who for who, known in self._tokens.items() if hmac.compare_digest(given, known)]
        return holders[0] if holders else None

    def session(self, person: Person, expires: int | None = None) -> str:
        """Signed with the person's token: any replica accepts it, and a new token ends it."""
        expires = int(time.time()) + SESSION_SECONDS if expires is None else expires
        claim = f"statewatch console\n{person.name}\n{expires}".encode(errors="replace")
        return f"{expires}.{hmac.digest(self._tokens[person], claim, 'sha256').hex()}"

    def _in_session(self, cookie: str) -> Person | None:
        match = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", cookie)
        if match and int(match[1]) > time.time():
            for person in self._tokens:
                if hmac.compare_digest(cookie, self.session(person, int(match[1]))):
                    return person
        return None

    def _named_by_proxy(self, request: Request) -> Person | None:
        # Two values mean that the proxy added its own to one that the client sent.
        names = request.headers.getlist(self._header)
        if not self._proxies or not request.client or len(names) != 1:
            return None
        peer = ip_address(request.client.host)
        if isinstance(peer, IPv6Address):
            peer = peer.ipv4_mapped or peer
        name = names[0].encode("latin-1").decode(errors="replace").strip()
        if not name or "," in name or not any(peer in network for network in self._proxies):
            return None
        return Person(name, any(fnmatchcase(name.casefold(), g) for g in self._proxy_approvers))

    def _add_tokens(self, given: Sequence[str], *, approver: bool) -> None:
        flag = "--approver" if approver else "--viewer"
        for item in _items(given):
            # No message quotes the item: a token given without its name would end up in a log.
            name, _, token = (part.strip() for part in item.partition("="))
            if not name or len(token) < SHORTEST_TOKEN:
                raise BadInput(
                    f"{flag} takes NAME=TOKEN, with a token of at least {SHORTEST_TOKEN} "
                    "characters and no comma. `openssl rand -hex 24` makes one."
                )
            if self.holder_of(token) or any(person.name == name for person in self._tokens):
                raise BadInput(f"{flag} {name}: each person needs their own name and token.")
            self._tokens[Person(name, approver)] = token.encode(errors="replace")


def asks_for_loopback(request: Request) -> bool:
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    return Address(host, 0).is_loopback


def _items(given: Iterable[str]) -> list[str]:
    return [item.strip() for text in given for item in text.split(",") if item.strip()]


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise BadInput(
            f"--trusted-proxy {text!r} is no address or network; write 10.0.3.7 or 10.0.3.0/24."
        ) from None
    if network.prefixlen == 0:
        raise BadInput(f"--trusted-proxy {text} would let anyone claim any name; narrow it.")
    return network
