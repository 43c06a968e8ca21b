"""Becoming the command, with the instrument on its Python's path."""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from statewatch.instrument.hooking import warn
from statewatch.instrument.starting import RECEIPT_VARIABLE, path_with

_BOOT_FOLDER = str(Path(__file__).parent / "boot")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_DEAF_FLAG = re.compile(r"-[bBdiOPqRsuvx]*[EIS]")
_PATIENCE_SECONDS = 10


class CannotLaunch(Exception):
    pass


def environment() -> dict[str, str]:
    """What has to be set for a Python to load the instrument."""
    return {"PYTHONPATH": path_with(_BOOT_FOLDER, os.environ.get("PYTHONPATH", ""))}


def launch(command: list[str]) -> NoReturn:
    program = shutil.which(command[0])
    if program is None:
        raise CannotLaunch(f"There is no program {command[0]!r} that can be run.")
    flags = _python_flags(program, command[1:])
    if deaf := next(filter(_DEAF_FLAG.match, flags or ()), None):
        raise CannotLaunch(f"With {deaf}, Python would not load the instrument. Leave it out.")
    variables = {**os.environ, **environment()}
    if flags is None:
        variables |= _await_receipt(command[0])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, variables)
    except OSError as error:
        raise CannotLaunch(f"Cannot run {command[0]}: {error.strerror}.") from None


def _python_flags(program: str, arguments: list[str]) -> list[str] | None:
    """The interpreter's own flags, or None if the program is not plainly Python."""
    words = [program, *arguments]
    with contextlib.suppress(OSError), Path(program).open("rb") as file:
        if (line := file.readline(256)).startswith(b"#!"):
            words = line[2:].decode(errors="replace").split()
            if words and Path(words[0]).name == "env":
                words = words[2:] if words[1:2] == ["-S"] else words[1:]
    if not (words and _PYTHON.fullmatch(Path(words[0]).name)):
        return None
    flags, rest = [], iter(words[1:])
    for word in rest:
        if not word.startswith("-") or word[:2] in ("-c", "-m"):
            break
        flags.append(word)
        if word in ("-X", "-W"):
            next(rest, None)
    return flags


def _await_receipt(name: str) -> dict[str, str]:
    """A shell or another launcher may start a Python, or may not. A process stays behind to see."""
    try:
        descriptor, receipt = tempfile.mkstemp(prefix="statewatch-instrument-")
    except OSError:
        warn(f"cannot check that {name} starts a Python, as there is no temporary folder")
        return {}
    os.close(descriptor)
    command = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return {RECEIPT_VARIABLE: receipt}
    try:
        if os.fork() == 0:  # so that the command has no child that it knows nothing of
            _watch(Path(receipt), command, name)
    finally:
        os._exit(0)


def _watch(receipt: Path, command: int, name: str) -> None:
    os.close(0)
    os.close(1)
    os.closerange(3, 1024)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    ended = []
    with contextlib.suppress(AttributeError, OSError):  # Linux's way, which also sees a zombie
        ended.append(os.pidfd_open(command))
    with contextlib.suppress(ProcessLookupError, KeyboardInterrupt):
        while receipt.exists() and time.monotonic() < deadline:
            os.kill(command, 0)
            if select.select(ended, [], [], 0.05)[0]:
                break
    if receipt.exists():
        receipt.unlink(missing_ok=True)
        warn(f"{name} has started no Python that loaded the instrument, so no SQL is tagged yet")
