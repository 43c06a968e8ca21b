"""Python imports this when it starts, since `statewatch instrument` puts it on PYTHONPATH.

Any version of Python must be able to read it.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 9)


def _load(name, folder):  # type: (str, str) -> None
    import importlib.util

    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _start():  # type: () -> None
    """By its path, since this environment may have no statewatch, or another version."""
    import importlib.util

    folder = os.path.dirname(_HERE)
    if importlib.util.find_spec("statewatch") is None:
        _load("statewatch", os.path.dirname(folder))
    _load("statewatch.instrument", folder)
    vars(importlib.import_module("statewatch"))["instrument"] = sys.modules["statewatch.instrument"]
    importlib.import_module("statewatch.instrument.starting").start(_HERE)


def _run_the_one_that_this_hides():  # type: () -> None
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if sys.version_info < _OLDEST_PYTHON:
        sys.stderr.write("statewatch instrument: this Python is older than 3.9; no SQL is tagged\n")
    else:
        _start()
finally:
    _run_the_one_that_this_hides()
