"""A private, temporary PostgreSQL, for the demo, `policy test` and the project's own tests."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import psycopg

from statewatch.core.errors import Unavailable

OLDEST_VERSION = 15
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def find_programs() -> Path:
    """The folder that holds `initdb` and `postgres`."""
    if chosen := os.environ.get("STATEWATCH_PG_BIN"):
        if not Path(chosen, "initdb").exists():
            raise Unavailable(f"STATEWATCH_PG_BIN is {chosen}, which holds no initdb.")
        return Path(chosen).resolve()
    folders = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    for pattern in ("usr/lib/postgresql/*", "usr/pgsql-*", "opt/homebrew/opt/postgresql@*"):
        folders += sorted(Path("/").glob(f"{pattern}/bin"), reverse=True)
    for folder in folders:
        if (folder / "postgres").exists() and _major_version(folder) >= OLDEST_VERSION:
            return folder
    raise Unavailable(
        f"Found no PostgreSQL {OLDEST_VERSION} or later to start. Install one (apt-get install "
        "postgresql, or conda-forge's postgresql), or set STATEWATCH_PG_BIN to its bin folder."
    )


def _major_version(folder: Path) -> int:
    answer = subprocess.run([folder / "postgres", "-V"], capture_output=True, text=True).stdout
    digits = answer.partition(") ")[2][:2]
    return int(digits) if digits.isdigit() else 0


def free_port() -> int:
    """A port that stays free for a server with SO_REUSEADDR, which asks for it by number.

    The connection leaves it in TIME_WAIT, so for a minute the system gives it to nobody else.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
        return int(address[1])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a stop signal, so that no child process is started and then forgotten."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    handlers = {n: signal.signal(n, lambda n, _: caught.append(n)) for n in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


class Cluster:
    """Listens on loopback, with SCRAM passwords. Leaving the block removes it and its data."""

    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        self.programs = find_programs()
        self.port = free_port()
        self.password = secrets.token_hex(16)  # of the superuser, `postgres`
        self.settings = {"fsync": "off", "unix_socket_directories": "", **(settings or {})}
        self._server: subprocess.Popen[bytes] | None = None
        # PostgreSQL refuses to run as root.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="statewatch-pg-"))
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder, ignore_errors=True)

    def url(self, database: str = "postgres", user: str = "postgres", password: str = "") -> str:
        return f"postgresql://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def write_file(self, name: str, content: bytes) -> Path:
        """A file that the server alone may read."""
        path = self.folder / name
        path.write_bytes(content)
        path.chmod(0o600)
        if self._account:
            os.chown(path, self._account.pw_uid, self._account.pw_gid)
        return path

    def start(self) -> None:
        command = [str(self.programs / "postgres"), "-D", "data", "-h", "127.0.0.1"]
        for name, value in {**self.settings, "port": self.port}.items():
            command += ["-c", f"{name}={value}"]
        log = self.folder / "server.log"
        with log.open("ab") as output, uninterrupted():
            self._server = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True, **self._as_account()
            )
        deadline = time.monotonic() + 60
        while self._server.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url(), connect_timeout=5).close()
                return
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise Unavailable(f"The private PostgreSQL did not start: {log.read_text()[-500:]}")

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT is PostgreSQL's fast shutdown; after SIGQUIT it recovers as from a crash."""
        if self._server:
            self._server.send_signal(how)
            self._server.wait()
            self._server = None

    def _create(self) -> None:
        if self._account:
            os.chown(self.folder, self._account.pw_uid, self._account.pw_gid)
        password_file = self.write_file("password", self.password.encode())
        command = [str(self.programs / "initdb"), "-D", "data", "-U", "postgres", "--no-sync"]
        command += ["-E", "UTF8", "--locale=C", "-A", "scram-sha-256", f"--pwfile={password_file}"]
        try:
            subprocess.run(command, capture_output=True, check=True, **self._as_account())
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"initdb failed: {error.stderr.decode().strip()}") from None
        except PermissionError:
            raise Unavailable(
                f"PostgreSQL cannot run as root, and the user nobody may not run {self.programs}. "
                "Install it outside root's home, or run this as another user."
            ) from None

    def _as_account(self) -> dict[str, Any]:
        options: dict[str, Any] = {"cwd": self.folder, "stdin": subprocess.DEVNULL}
        if self._account:
            options |= {"user": self._account.pw_uid, "group": self._account.pw_gid}
            options["extra_groups"] = []
        return options
