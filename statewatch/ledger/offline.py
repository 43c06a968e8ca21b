"""Verifying an export."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from statewatch.core.errors import BadInput
from statewatch.ledger.exporting import Exported, json_line
from statewatch.ledger.reading import SyncConnection
from statewatch.ledger.verifying import PROGRESS_STEP, OnProgress, check_start
from statewatch.ledger.walk import Broken, Report, Trust, Walk

_ENVELOPE = re.compile(
    rb'\{"seq":(\d{1,18}),"line":(\d{1,18}),"lines":(\d{1,18}),"filtered":(true|false),'
    rb'"previous":"([0-9a-f]{64})","hash":"([0-9a-f]{64})","bytes":(\d{1,18}),'
)
_NOT_IN_LEDGER = """
    select min(n) filter (where n > pruned_seq), count(*) filter (where n <= pruned_seq)
    from unnest(%s::bigint[], %b::bytea[]) as given (n, digest), statewatch.chain
    where not exists (select from statewatch.entries where seq = n and hash = digest)
"""


def verify_export(
    path: Path,
    trust: Trust | None = None,
    *,
    ledger: SyncConnection | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """With `ledger`, each entry must also be the one that the ledger holds."""
    walk = Walk(trust or Trust())
    try:
        _verify(path, walk, _Comparison(ledger), progress)
    except Broken as broken:
        return walk.failed(broken)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    return walk.report


class _Comparison:
    def __init__(self, ledger: SyncConnection | None) -> None:
        self.ledger, self.pruned = ledger, 0
        self._seqs: list[int] = []
        self._hashes: list[bytes] = []

    def add(self, entry: Exported) -> None:
        if self.ledger:
            self._seqs.append(entry.seq)
            self._hashes.append(entry.hash)
        if self.ledger and (len(self._seqs) == PROGRESS_STEP or entry.line == entry.lines):
            [(seq, pruned)] = self.ledger.execute(_NOT_IN_LEDGER, [self._seqs, self._hashes])
            if seq is not None:
                raise Broken(seq, f"Entry {seq} is not the one that the ledger holds.")
            self._seqs, self._hashes, self.pruned = [], [], self.pruned + pruned


def _verify(path: Path, walk: Walk, comparison: _Comparison, progress: OnProgress | None) -> None:
    first: Exported | None = None
    number = 0
    for number, line in enumerate(_lines(path), 1):
        entry = _parse(line)
        if entry is None and first is None and not line.startswith(b"{"):
            raise BadInput(
                f"{path} does not begin with an entry. Give the JSON Lines just as `audit export` "
                "wrote them; a CSV export cannot be verified."
            )
        if entry is None:
            seq = walk.seq + 1 if first and not first.filtered else None
            raise Broken(seq, f"Line {number} was edited or reformatted since it was exported.")
        if first is None and not entry.filtered:
            walk.resume(entry.seq - 1, entry.previous, _lineage_before(entry, path))
        elif first is None or (first.filtered and entry.seq > walk.seq + 1):
            walk.resume(entry.seq - 1, entry.previous)
        first = first or entry
        previous = walk.hash
        walk.step(entry.seq, entry.hash, entry.body)
        if entry.line != number:
            raise Broken(entry.seq, f"Lines were removed or moved before entry {entry.seq}.")
        as_written = entry._replace(lines=first.lines, filtered=first.filtered, previous=previous)
        if line != json_line(as_written):
            raise Broken(entry.seq, f"Entry {entry.seq} was edited, on line {number}.")
        comparison.add(entry)
        if progress and number % PROGRESS_STEP == 0:
            progress(number, first.lines)
    if first is None:
        raise BadInput(f"{path} holds no entries, so there is nothing to verify.")
    if number != first.lines:
        raise Broken(
            walk.seq + 1,
            f"The export ends after entry {walk.seq} with {number} of its {first.lines} lines.",
        )
    if not first.filtered:
        check_start(walk, first.seq - 1, first.previous)
    walk.finish(whole=not first.filtered)
    _note_limits(walk.report, first.filtered, comparison)


def _lineage_before(first: Exported, path: Path) -> bytes:
    """As the prune that cut there recorded it. An older statewatch's has none."""
    for line in _lines(path) if first.seq > 1 else ():
        if b'"kind":"prune"' in line:
            with suppress(ValueError, KeyError, TypeError):
                entry = orjson.loads(line)
                if (entry["kind"], entry["data"]["seq"]) == ("prune", first.seq - 1):
                    return bytes.fromhex(entry["data"]["lineage"]) or first.previous
    return first.previous


def _note_limits(report: Report, filtered: bool, comparison: _Comparison) -> None:
    if comparison.ledger:
        same = report.entries - comparison.pruned
        pruned = f"; it has pruned the other {comparison.pruned}" if comparison.pruned else ""
        report.notes.append(f"The ledger holds {same} of these entries as they are{pruned}.")
    if filtered:
        report.notes.append("The export is filtered, so it cannot show that nothing was left out.")
    if filtered and not comparison.ledger:
        report.notes.append("Give --ledger to compare its entries with the ledger's.")


def _parse(line: bytes) -> Exported | None:
    if not (match := _ENVELOPE.match(line)):
        return None
    previous, digest = bytes.fromhex(match[5].decode()), bytes.fromhex(match[6].decode())
    body = b"{" + line[max(len(line) + 1 - int(match[7]), 0) :]
    seq, number, lines = map(int, match.group(1, 2, 3))
    return Exported(seq, number, lines, match[4] == b"true", previous, digest, body)


def _lines(path: Path) -> Iterator[bytes]:
    """The lines in UTF-8, whatever an editor or a shell did to their encoding and ends."""
    with path.open("rb") as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        for line in io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="replace"):
            if text := line.strip():
                yield text.encode()
