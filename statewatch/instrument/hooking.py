"""Wrapping a library's functions when it is imported, and saying so when that fails."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

Hook = Callable[[Any], None]  # is given a module
Function = Callable[..., Any]

_COROUTINE = 0x80  # inspect.CO_COROUTINE; that module loads slowly
_said: set[str] = set()


def warn(text: str) -> None:
    """Once. Not through `logging` or `warnings`, which the application may have silenced."""
    if text not in _said:
        _said.add(text)
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"statewatch instrument: {text}\n")
            sys.stderr.flush()


def around(owner: Any, name: str) -> Callable[[Function], None]:
    """Replace a function with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Function) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(original, *args, **kwargs)

        chosen = call_async if wrapper.__code__.co_flags & _COROUTINE else call
        setattr(owner, name, functools.wraps(original)(chosen))

    return replace


def watch_imports(hooks: Mapping[str, Hook]) -> None:
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if name in sys.modules:
            _apply(hook, sys.modules[name])


def _apply(hook: Hook, module: Any) -> None:
    try:
        hook(module)
    except Exception as error:
        warn(f"cannot hook this version of {module.__name__}, so SQL may name no run: {error!r}")


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks
        self._seeking: set[str] = set()  # another finder of this kind may ask this one in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._hooks or name in self._seeking:
            return None
        self._seeking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._seeking.discard(name)
        if spec and spec.loader:
            spec.loader = _HookingLoader(spec.loader, self._hooks[name])  # type: ignore[assignment]
        return spec


class _HookingLoader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _apply(self._hook, module)
