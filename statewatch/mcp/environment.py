"""The command and the environment of a tool server that the sidecar starts."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from statewatch.config.servers import ServerSettings
from statewatch.config.settings import Settings
from statewatch.core.errors import BadInput

# libpq's variables describe the sidecar's own way into PostgreSQL, but for these few.
_WITHHELD = re.compile(r"STATEWATCH_.*|PG(?!TZ$|DATESTYLE$|CLIENTENCODING$|APPNAME$)[A-Z]+")
_PASSWORD = re.compile(r"://[^:/@]*:([^@]+)@|password\s*=\s*'?([^\s'&]+)")
_DATABASE_URL = "{database_url}"


def passwords_in(url: str) -> set[str]:
    """As they are written there, and decoded."""
    written = {match[1] or match[2] for match in _PASSWORD.finditer(url)}
    return written | {unquote(password) for password in written}


def child_command(name: str, server: ServerSettings, gate_url: str | None) -> list[str]:
    command = server.command or []
    if gate_url is None and any(_DATABASE_URL in word for word in [*command, *server.env.values()]):
        raise BadInput(
            f"The tool server {name} asks for {_DATABASE_URL}, but there is no gate. "
            "Give --database."
        )
    return [word.replace(_DATABASE_URL, gate_url or "") for word in command]


def child_environment(
    inherited: Mapping[str, str], settings: Settings, server: ServerSettings, gate_url: str | None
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
    own = {name: text.replace(_DATABASE_URL, gate_url or "") for name, text in server.env.items()}
    return {**environment, **own, **gate}
