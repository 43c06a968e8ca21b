"""The command and the environment of a tool server that the sidecar starts."""

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

from statewatch.config.servers import ServerSettings
from statewatch.config.settings import Settings
from statewatch.core.errors import BadInput

# libpq's variables describe the sidecar's own way into PostgreSQL, but for these few.
_WITHHELD = re.compile(r"STATEWATCH_.*|PG(?!TZ$|DATESTYLE$|CLIENTENCODING$|APPNAME$)[A-Z]+")
_PASSWORD = re.compile(r"://[^:/@]*:([^@]+)@|password\s*=\s*'?([^\s'&]+)")
_DATABASE_URL, _DATABASE_USER = "{database_url}", "{database_user}"


def passwords_in(url: str) -> set[str]:
    """As they are written there, and decoded."""
    written = {match[1] or match[2] for match in _PASSWORD.finditer(url)}
    return written | {unquote(password) for password in written}


def child_command(
    name: str, server: ServerSettings, gate_url: str | None, login: str | None = None
) -> list[str]:
    """`login` is that of a worker of a pool."""
    command = server.command or []
    words = [*command, *server.env.values()]
    for placeholder in (_DATABASE_URL, _DATABASE_USER):
        if gate_url is None and any(placeholder in word for word in words):
            raise BadInput(
                f"The tool server {name} asks for {placeholder}, but there is no gate. "
                "Give --database, with `capture: gate`."
            )
    return [_as_worker(_filled(word, gate_url, login), gate_url, login) for word in command]


def child_environment(
    inherited: Mapping[str, str],
    settings: Settings,
    server: ServerSettings,
    gate_url: str | None,
    login: str | None = None,
) -> dict[str, str]:
    """`inherited` without the sidecar's credentials, under whatever name, and with the gate."""
    urls = [url.get_secret_value() for url in (settings.database, settings.ledger) if url]
    keys = (
        settings.http_token,
        settings.redact.key,
        settings.approvals.webhook,
        settings.alarms.webhook,
    )
    secrets = {key.get_secret_value() for key in keys if key}.union(urls, *map(passwords_in, urls))
    environment = {
        name: value
        for name, value in inherited.items()
        if not _WITHHELD.fullmatch(name) and secrets.isdisjoint({value, *passwords_in(value)})
    }
    gate = dict.fromkeys(server.database_env, gate_url) if gate_url else {}
    own = {name: _filled(text, gate_url, login) for name, text in server.env.items()}
    if gate_url and login and own.get("PGPORT") == str(urlsplit(gate_url).port):
        own["PGUSER"] = login
    merged = {**environment, **own, **gate}
    return {name: _as_worker(text, gate_url, login) for name, text in merged.items()}


def _filled(text: str, gate_url: str | None, login: str | None) -> str:
    user = login or unquote(urlsplit(gate_url or "").username or "")
    return text.replace(_DATABASE_USER, user).replace(_DATABASE_URL, gate_url or "")


def _as_worker(text: str, gate_url: str | None, login: str | None) -> str:
    """With `login` as the user of each URL that leads to the gate, also one that is spelt out."""
    if not (gate_url and login):
        return text
    host, _, port = urlsplit(gate_url).netloc.rpartition("@")[2].rpartition(":")
    address = rf"(?:{re.escape(host)}|localhost):{port}\b"
    url = rf"(?<!jdbc:)(postgres[\w+]*://)(?:[^:/@\s]*(:[^/@\s]*)?@)?({address})"
    return re.sub(url, rf"\g<1>{quote(login, safe='')}\2@\3", text)
