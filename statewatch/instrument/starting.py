"""Setting the hooks as the interpreter starts. Each waits until its library is imported."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from statewatch.instrument import (
    for_asyncpg,
    for_psycopg,
    for_psycopg2,
    incoming,
    outgoing,
    spawning,
)
from statewatch.instrument.hooking import around, warn, watch_imports
from statewatch.instrument.origins import share

# Names a file whose removal tells `statewatch instrument` that a Python has loaded this.
RECEIPT_VARIABLE = "STATEWATCH_INSTRUMENT_RECEIPT"


def start(boot_folder: str) -> None:
    parts = (spawning, incoming, outgoing, for_psycopg, for_psycopg2, for_asyncpg)
    watch_imports({name: hook for part in parts for name, hook in part.HOOKS.items()})
    _stay_first(boot_folder)
    os.register_at_fork(before=_warn_of_fork, after_in_child=lambda: share.set(None))
    if receipt := os.environ.pop(RECEIPT_VARIABLE, None):
        with contextlib.suppress(OSError):
            os.unlink(receipt)


def _warn_of_fork() -> None:
    """The new process is a pool's worker more often than not."""
    if share.get():
        warn("a process that a run's request starts has no run, unless it uses acting_for()")


def path_with(boot_folder: str, path: str) -> str:
    """A value for PYTHONPATH."""
    others = [entry for entry in path.split(os.pathsep) if entry != boot_folder] if path else []
    return os.pathsep.join([boot_folder, *others])


def _stay_first(boot_folder: str) -> None:
    """Launchers such as `opentelemetry-instrument` put a sitecustomize of their own in front."""

    @around(os, "execv")
    def execv(original: Callable[..., Any], *args: Any) -> Any:
        os.environ["PYTHONPATH"] = path_with(boot_folder, os.environ.get("PYTHONPATH", ""))
        return original(*args)

    @around(os, "execve")
    def execve(original: Callable[..., Any], path: Any, argv: Any, env: Any) -> Any:
        if boot_folder in env.get("PYTHONPATH", ""):
            env = {**env, "PYTHONPATH": path_with(boot_folder, env["PYTHONPATH"])}
        return original(path, argv, env)
