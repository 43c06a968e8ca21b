"""Finding, reading and watching policy files."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from statewatch.core import yamlfile
from statewatch.core.yamlfile import Mistakes
from statewatch.policy.building import policy_from_document
from statewatch.policy.rules import Policy
from statewatch.policy.sets import PolicySet

_Contents = list[tuple[str, bytes | str]]  # each file's name and what it holds
_ANY_SIZE = 1 << 30  # for texts that were within the limit when they were first loaded
_SETTLING_SECONDS = 0.1


def is_test_file(path: Path) -> bool:
    return bool(re.search(r"[._]test\.ya?ml$", path.name, re.IGNORECASE))


def policy_files(paths: Sequence[Path]) -> list[Path]:
    """The files that were named and those in or below the folders, each once."""
    seen: set[Path] = set()

    def walk(path: Path) -> Iterator[Path]:
        if (real := path.resolve()) in seen:
            return
        seen.add(real)
        if not path.is_dir():
            yield path
            return
        for entry in sorted(path.iterdir()):
            # Hidden entries include the `..data` copies in a mounted ConfigMap.
            if not entry.name.startswith(".") and (entry.is_dir() or _is_policy_file(entry)):
                yield from walk(entry)

    try:
        return [file for path in paths for file in walk(Path(path))]
    except OSError as error:
        raise Mistakes([f"{error.filename}: cannot be read: {error.strerror}"]) from None
    except RuntimeError as loop:
        raise Mistakes([f"a policy file cannot be read: {loop}"]) from None


def _is_policy_file(path: Path) -> bool:
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    return is_yaml and not is_test_file(path) and path.name != "statewatch.yaml"


def load_policies(paths: Sequence[Path], max_bytes: int = 1 << 20) -> PolicySet:
    """Load files and folders. Raises BadInput with the file and line of each mistake."""
    return _parse(_read(paths, max_bytes), max_bytes)


def survey(paths: Sequence[Path], max_bytes: int) -> tuple[PolicySet, list[str]]:
    """The sound rules, which are for further checks only, and the mistakes in the others."""
    mistakes: list[str] = []
    return _sound_parts(_read(paths, max_bytes), max_bytes, mistakes), mistakes


def parse_policies(texts: Sequence[str]) -> PolicySet:
    return _parse([(f"policy {n}", text) for n, text in enumerate(texts, 1)], _ANY_SIZE)


def _read(paths: Sequence[Path], max_bytes: int) -> _Contents:
    return [(str(path), yamlfile.read_bytes(path, max_bytes)) for path in policy_files(paths)]


def _parse(contents: _Contents, max_bytes: int) -> PolicySet:
    mistakes: list[str] = []
    policies = _sound_parts(contents, max_bytes, mistakes)
    if mistakes:
        raise Mistakes(mistakes)
    return policies


def _sound_parts(contents: _Contents, max_bytes: int, mistakes: list[str]) -> PolicySet:
    policies: dict[str, Policy] = {}
    for source, content in contents:
        try:
            documents = yamlfile.parse_documents(content, source, max_bytes)
        except Mistakes as error:
            mistakes += error.lines
            continue
        if not documents:  # also what a file looks like halfway through being saved
            mistakes.append(f"{source}:1: the file is empty; write a policy in it or remove it")
        for document in documents:
            policy = policy_from_document(document, max_bytes, mistakes)
            if policy and (first := policies.setdefault(policy.name, policy)) is not policy:
                mistakes.append(
                    f"{document.where('name')}: duplicate policy name: `{policy.name}` is also at "
                    f"{first.document.where('name')}; rename one"
                )
    return PolicySet(policies.values())


class PolicyWatcher:
    """Notices changes by content, so neither a symlink swap nor an old timestamp hides one."""

    def __init__(self, paths: Sequence[Path], max_bytes: int = 1 << 20) -> None:
        self._paths, self._max_bytes = paths, max_bytes
        self._seen: _Contents | str | None = None  # a text is the reason why reading failed

    def poll(self) -> PolicySet | None:
        """The policies if the files changed, else None. Raises BadInput once per bad change."""
        current = self._look()
        if current == self._seen:
            return None
        # A swap in mid-read would mix two versions, and an editor or git takes a file away for a
        # moment to replace it: runs that began then would go without its policy.
        for _ in range(3):
            if self._seen is not None:
                time.sleep(_SETTLING_SECONDS)
            earlier, current = current, self._look()
            if current == earlier:
                break
        self._seen = current
        if isinstance(current, str):
            raise Mistakes([current])
        return _parse(current, self._max_bytes)

    def _look(self) -> _Contents | str:
        try:
            return _read(self._paths, self._max_bytes)
        except Mistakes as error:
            return str(error)
