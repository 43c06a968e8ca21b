"""Turning captured record text into changes."""

import csv
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, compress

from statewatch.core.netting import changes_between
from statewatch.core.records import Change, Row, Table
from statewatch.core.values import parse_record, to_json
from statewatch.database.catalog import Relation

_WORTH_CSV = 4  # rows
_TEXT_BYTES = sys.getsizeof("")
_CSV_FIELD = csv.field_size_limit()
_EMPTY_STRING = re.compile(r'""(?<=[(,]"")[,)]')

# A relation's oid, its signature, and the row images before and after. An insert has no image
# before and a delete none after.
Images = tuple[int, str, Sequence[str | None], Sequence[str | None]]


def images_from(rows: Iterable[bytes], start: int, *shapes: str) -> list[Images]:
    """From what `statewatch.take` returns; the value of each row begins at `start`."""
    by_table: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for row in rows:
        oid, before, after = str(memoryview(row)[start:], "utf-8").split("\0")
        befores, afters = by_table[oid]
        if before:
            befores.append(before)
        if after:
            afters.append(after)
    signatures = _signatures(*shapes)
    return [(int(oid), signatures.get(oid, ""), *texts) for oid, texts in by_table.items()]


@lru_cache(maxsize=256)
def _signatures(*shapes: str) -> Mapping[str, str]:
    """By oid, as the catalog spells them. A version is `oid-position-xmin-xmax`."""
    tables, names, versions = (to_json("_text", text) for text in shapes)
    by_table = defaultdict(list)
    parts = (version.split("-", 2) for version in versions)
    for oid, _, version in sorted(parts, key=lambda part: int(part[1])):
        by_table[oid].append(version)
    return {
        oid: f"{name}{{{','.join(by_table[oid])}}}" for oid, name in zip(tables, names, strict=True)
    }


def fewest_records(images: Iterable[Images]) -> int:
    """How many records have changed at least, found without parsing a row."""
    return sum(
        max(len(set(befores) - set(afters)), len(set(afters) - set(befores)))
        for _, _, befores, afters in images
    )


def parsed_bytes(images: Iterable[Images]) -> int:
    """About how much memory the rows will take, found without parsing one."""
    total = 0
    for _, signature, befores, afters in images:
        columns = signature.count(",") + 1
        for text in filter(None, chain(befores, afters)):
            # Values of under two characters are shared, and take no memory of their own.
            total += len(text) + 8 * columns + _TEXT_BYTES * min(columns, len(text) // 3)
    return total


def changes_from(images: Iterable[Images], relations: Mapping[int, Relation]) -> list[Change]:
    """Raises LookupError or ValueError where the rows do not fit what `relations` says."""
    by_table: dict[Table, tuple[list[Row], list[Row]]] = {}
    for oid, _, befores, afters in images:
        relation = relations[oid]
        gone, come = by_table.setdefault(relation.table, ([], []))
        gone += _rows(relation, befores)
        come += _rows(relation, afters)
    changes = []
    for table, (gone, come) in by_table.items():
        changes += changes_between(table, gone, come)
    return changes


def parse_records(texts: Sequence[str]) -> list[Row]:
    """As `parse_record` does each, but in C where it can: record text is nearly CSV.

    The csv module has a limit on fields, and cannot tell the empty string from NULL.
    """
    if len(texts) < _WORTH_CSV:
        return [parse_record(text) for text in texts]
    fits = [len(text) < _CSV_FIELD and not _EMPTY_STRING.search(text) for text in texts]
    lines = csv.reader((text[1:-1] for text in compress(texts, fits)), escapechar="\\")
    rows: list[Row] = []
    for text, fit in zip(texts, fits, strict=True):
        fields = next(lines) if fit else None
        if not fields:
            rows.append(parse_record(text))
        else:
            rows.append(tuple([field or None for field in fields] if "" in fields else fields))
    return rows


def _rows(relation: Relation, texts: Sequence[str | None]) -> list[Row]:
    width = len(relation.table.columns)
    present = [text for text in texts if text is not None]
    rows: list[Row] = parse_records(present) if width else [() for _ in present]
    if rows and len(rows[0]) != width:
        raise ValueError(f"the columns of {relation.table.name} have changed")
    if relation.order:
        return [tuple([row[at] for at in relation.order]) for row in rows]
    return rows
