"""What libpq's connection options mean, for the gate's logins, which do not go through libpq.

As there, files are looked at anew for each login, so that tokens and certificates can be rotated.
"""

import re
import socket
import ssl
import stat
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from statewatch.gate.handshake import ALPN_PROTOCOL

_FIELD = r"((?:\\.|[^:\\])*)"
_PASSFILE_LINE = re.compile(":".join([_FIELD] * 4) + r":((?:\\.|[^:])*)")
_SETTING = re.compile(rb"(?:-c\s*|--)([\w.-]+)=((?:\\.|\S)*)")
# The name of each option's TCP setting; macOS has another for the first.
_TCP_SETTINGS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_TLS_FILES = {
    "sslrootcert": "root.crt",
    "sslcrl": "root.crl",
    "sslcert": "postgresql.crt",
    "sslkey": "postgresql.key",
}
_TLS_VERSIONS = {
    "tlsv1": ssl.TLSVersion.TLSv1,
    "tlsv1.1": ssl.TLSVersion.TLSv1_1,
    "tlsv1.2": ssl.TLSVersion.TLSv1_2,
    "tlsv1.3": ssl.TLSVersion.TLSv1_3,
}


def password(options: Mapping[str, str]) -> str:
    """The one that is given, or else the first in the password file that fits."""
    if given := options.get("password"):
        return given
    path = Path(options.get("passfile") or Path("~/.pgpass").expanduser())
    try:
        if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            return ""  # others can read it, so libpq does not
        lines = path.read_text(encoding="utf-8", errors="replace").split("\n")
    except OSError:
        return ""
    host = options["host"]
    hosts = (host, "localhost") if host[:1] in "/@" else (host,)
    wanted = hosts, (options["port"],), (options["dbname"],), (options["user"],)
    for line in lines:
        found = None if line.startswith("#") else _PASSFILE_LINE.match(line)
        if found and all(
            field == "*" or _unescaped(field) in names
            for field, names in zip(found.groups(), wanted, strict=False)
        ):
            return _unescaped(found[5])
    return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field)


def startup_settings(parameters: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """What a startup packet sets: with `-c` among its options, or as a parameter of its own."""
    settings = {
        name.lower().replace(b"-", b"_"): re.sub(rb"\\(.)", rb"\1", value)
        for name, value in _SETTING.findall(parameters.get(b"options", b""))
    }
    return settings | {name.lower(): value for name, value in parameters.items()}


def set_keepalives(connection: socket.socket, options: Mapping[str, str]) -> None:
    if not int(options.get("keepalives") or 1):
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, setting in _TCP_SETTINGS.items():
        value = int(options.get(option) or 0)  # 0 leaves the system's default
        if value > 0 and hasattr(socket, setting):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, setting), value)


def tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    files = []
    for option, default in _TLS_FILES.items():
        path = Path(options.get(option) or Path(f"~/.postgresql/{default}").expanduser())
        if path.exists():
            files.append((option, path, path.stat().st_mtime_ns))
    given = tuple((name, value) for name, value in options.items() if name.startswith("ssl"))
    return _tls_context(given, tuple(files))


@lru_cache(maxsize=4)
def _tls_context(
    given: tuple[tuple[str, str], ...], stamped_files: tuple[tuple[str, Path, int], ...]
) -> ssl.SSLContext:
    """Kept until one of the files changes, since loading certificates is slow."""
    options, files = dict(given), {option: path for option, path, _ in stamped_files}
    mode = options.get("sslmode", "prefer")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify-full"
    context.set_alpn_protocols([ALPN_PROTOCOL])
    if oldest := options.get("ssl_min_protocol_version"):
        context.minimum_version = _TLS_VERSIONS[oldest.lower()]
    if newest := options.get("ssl_max_protocol_version"):
        context.maximum_version = _TLS_VERSIONS[newest.lower()]
    # A root certificate that is there is used whatever the mode.
    if options.get("sslrootcert") == "system":
        context.load_default_certs()
    elif "sslrootcert" in files:
        context.load_verify_locations(files["sslrootcert"])
        if "sslcrl" in files or options.get("sslcrldir"):
            context.load_verify_locations(files.get("sslcrl"), options.get("sslcrldir"))
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    elif not mode.startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    if "sslcert" in files and options.get("sslcertmode") != "disable":
        context.load_cert_chain(
            files["sslcert"], files.get("sslkey"), options.get("sslpassword", "")
        )
    return context
