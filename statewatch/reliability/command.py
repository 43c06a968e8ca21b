"""Running the user's agent command once, within a time limit."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO

from statewatch.core.errors import BadInput

_SECONDS_TO_QUIT = 2


def run_command(
    command: Sequence[str],
    variables: Mapping[str, str],
    output: IO[bytes],
    seconds: float,
    interrupted: Callable[[], bool],
) -> int | None:
    """Its exit status, or None if it had to be stopped. Nothing that it started lives on."""
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise BadInput(f"Cannot run {command[0]}: {getattr(error, 'strerror', error)}.") from None
    try:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not interrupted():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(0.05)
        if (status := process.poll()) is not None:
            return status
        _signal_group(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_QUIT)
        return None
    finally:
        _signal_group(process, signal.SIGKILL)
        process.wait()


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
