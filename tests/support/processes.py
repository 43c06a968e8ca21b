"""Starting `statewatch` as a process of its own, without paying for its imports each time.

They cost about a second, so the process is forked from one that has made them already. That cannot
show how the interpreter itself starts, so a new one is used whenever a test changes a variable that
Python or a library might read on import, and throughout `make test-release`. Forked processes
share whatever a module computes on import, random values included.
"""

import multiprocessing.connection
import os
import pkgutil
import runpy
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import statewatch
from tests.support.release import IS_RELEASE

_FIRST_ENVIRONMENT = dict(os.environ)
_READ_AFTER_IMPORT = ("STATEWATCH_", "PYTEST_")
_collecting = threading.Lock()  # an exit status can be read once, and any start reads them all


def start_statewatch(arguments, *, stdout, stderr, env=None, cwd=None):
    """`stdout` and `stderr` are paths to append to. The result is used like a `Popen`."""
    arguments, env = list(map(str, arguments)), {**os.environ, **(env or {})}
    changed = {name for name, _ in env.items() ^ _FIRST_ENVIRONMENT.items()}
    if not IS_RELEASE and all(name.startswith(_READ_AFTER_IMPORT) for name in changed):
        return _Forked(arguments, stdout, stderr, env, cwd or Path.cwd())
    with stdout.open("ab") as out, stderr.open("ab") as err:
        command = [sys.executable, "-m", "statewatch", *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        return subprocess.Popen(command, env=env, cwd=cwd, **streams)


@cache
def _fork_server():
    modules = [module.name for module in pkgutil.walk_packages(statewatch.__path__, "statewatch.")]
    programs = ("statewatch.__main__", "statewatch.demo.")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in modules if not name.startswith(programs)])
    return context


def _become_statewatch(arguments, stdout, stderr, env, cwd):
    for descriptor, path in ((0, os.devnull), (1, stdout), (2, stderr)):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv[1:] = arguments
    runpy.run_module("statewatch", run_name="__main__", alter_sys=True)


class _Forked:
    def __init__(self, arguments, *surroundings):
        self.args = ["statewatch", *arguments]
        self._process = _fork_server().Process(
            target=_become_statewatch, args=(arguments, *surroundings), daemon=True
        )
        with _collecting:
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        with _collecting:
            return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
