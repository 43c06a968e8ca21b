"""Joining two of a run's steps on one record, between which someone else may have written it."""

import math
import re
import struct
from decimal import MAX_PREC, Context, Decimal
from typing import NamedTuple

from statewatch.core.records import Change, Column, Overlap, OverlapKind

_EXACTLY = Context(prec=MAX_PREC)
_INTEGER_BITS = {"int2": 15, "int4": 31, "int8": 63}
_FLOAT_FORMATS = {"float4": "f", "float8": "d"}
_QUANTITIES = {*_INTEGER_BITS, *_FLOAT_FORMATS, "numeric", "money"}
_MOMENTS = {"date", "timestamp", "timestamptz", "time", "timetz"}
_MADE_OF_PARTS = {"json", "jsonb", "hstore", "xml", "bytea", "interval", "tsvector", "varbit"}
_TEXTS = {"text", "varchar", "citext"}
_IDENTIFIER = re.compile(r"(?i:(^|_)id)$|[a-z]I[dD]$")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
_DOLLARS = re.compile(r"-?\$[\d,]+\.\d\d")  # other locales' money is not added up
_DIGITS = re.compile(r"numeric\((\d+),(-?\d+)\)")


class _Move(NamedTuple):
    """One column of a change."""

    before: str | None
    after: str | None
    overlap: Overlap | None = None


def joined(first: Change, second: Change) -> Change:
    """What two changes of one record come to, without what others did between them.

    They have one shape, and the record exists between them.
    """
    table, written, found = second.table, first.row, second.before or ()
    if written == found and not first.overlaps:
        return Change(table, first.before, second.after)
    cells = []
    for at, column in enumerate(table.columns):
        overlap = first.overlaps.get(column.name) if first.overlaps else None
        # A delete leaves each column as it finds it.
        step = _Move(found[at], second.row[at])
        if not table.differs(at, step.before, step.after):
            step = _Move(step.after, step.after)
        undisturbed = not table.differs(at, written[at], found[at])
        if first.before is None:
            cells.append(_after_insert(column, _Move(None, written[at], overlap), step))
        elif _is_written(first, at, overlap):
            earlier = _Move(first.before[at], written[at], overlap)
            cells.append(_after_update(column, earlier, step, undisturbed=undisturbed))
        elif step.before != step.after:
            cells.append(step)
        elif undisturbed or overlap:
            cells.append(step._replace(overlap=overlap))
        else:
            cells.append(step._replace(overlap=Overlap(OverlapKind.THEIRS, written[at])))
    named = zip(table.columns, cells, strict=True)
    return Change(
        table,
        None if first.before is None else tuple(cell.before for cell in cells),
        None if second.after is None else tuple(cell.after for cell in cells),
        {column.name: cell.overlap for column, cell in named if cell.overlap} or None,
    )


def _is_written(update: Change, at: int, overlap: Overlap | None) -> bool:
    if overlap:
        return overlap.kind is not OverlapKind.THEIRS
    return update.table.differs(at, (update.before or ())[at], update.row[at])


def _after_insert(column: Column, earlier: _Move, step: _Move) -> _Move:
    if step.before == step.after:
        return earlier
    own = earlier.overlap.other if earlier.overlap else earlier.after
    total = None if own == step.before else _moved(column, own, step.before, step.after)
    return _Move(None, step.after, Overlap(OverlapKind.TOPPED_UP, total) if total else None)


def _after_update(column: Column, earlier: _Move, step: _Move, *, undisturbed: bool) -> _Move:
    overlap = earlier.overlap
    if step.before == step.after:
        return earlier
    summable = overlap is None or overlap.kind is OverlapKind.SUMMED
    if undisturbed:
        if overlap and overlap.kind is OverlapKind.EDITED:  # this step may take the others back
            overlap = overlap._replace(kind=OverlapKind.PERHAPS_UNDONE)
        return _Move(earlier.before, step.after, overlap)
    # As if the others had gone first: the run's last value stands, and so does its steps' sum.
    if summable and (start := _moved(column, earlier.before, earlier.after, step.before)):
        return _Move(start, step.after, overlap or Overlap(OverlapKind.SUMMED, earlier.before))
    return _Move(earlier.before, step.after, Overlap(_kind(column, earlier, step), step.before))


def _kind(column: Column, earlier: _Move, step: _Move) -> OverlapKind:
    """Of a column that both wrote, and whose steps cannot be added up."""
    edited = (
        _is_quantity(column)
        or column.base in _MOMENTS | _MADE_OF_PARTS
        or column.base.startswith("_")
        or (column.base in _TEXTS and _is_edit(earlier.after, step.before))
    )
    if edited:
        one_way = not earlier.overlap and _direction(column, earlier) * _direction(column, step) > 0
        return OverlapKind.EDITED if one_way else OverlapKind.PERHAPS_UNDONE
    if earlier.overlap and earlier.overlap.kind is not OverlapKind.REPLACED:
        return OverlapKind.PERHAPS_UNDONE
    known = (earlier.before, earlier.overlap.other) if earlier.overlap else (step.before,)
    # With a third value that it may have had, trying two of them proves nothing.
    return OverlapKind.REPLACED if step.before in known else OverlapKind.EDITED


def _is_edit(old: str | None, new: str | None) -> bool:
    """Whether a text was added to or cut, as notes are, and not replaced, as a status is."""
    return bool(old and new and (old in new or new in old or " " in old))


def _direction(column: Column, step: _Move) -> int:
    """1 if a step makes its value greater or longer, -1 for the reverse, and otherwise 0."""
    before, after = step.before or "", step.after or ""
    if _is_quantity(column):
        old, new = _number(before), _number(after)
        return 0 if old is None or new is None else int(new.compare(old))
    if column.base in _MOMENTS:
        return (after > before) - (after < before)
    return (len(after) > len(before)) - (len(after) < len(before))


def _is_quantity(column: Column) -> bool:
    """The difference between two ids means nothing."""
    return column.base in _QUANTITIES and not _IDENTIFIER.search(column.name)


def _number(text: str | None) -> Decimal | None:
    """None for NULL, NaN, an infinity or a redacted value."""
    if text and _DOLLARS.fullmatch(text):
        return Decimal(text.replace("$", "").replace(",", ""))
    return Decimal(text) if text and _NUMBER.fullmatch(text) else None


def _moved(column: Column, value: str | None, start: str | None, end: str | None) -> str | None:
    """`value + (end - start)`, if the column holds quantities and can hold that one exactly."""
    terms = [_number(text) for text in (value, start, end)] if _is_quantity(column) else []
    numbers = [term for term in terms if term is not None]
    if len(numbers) < 3:
        return None
    total = _EXACTLY.add(numbers[0], _EXACTLY.subtract(numbers[2], numbers[1]))
    if not all(_holds(column, number) for number in (*numbers, total)):
        return None
    if column.base == "money":
        return f"{'-' * (total < 0)}${total.copy_abs():,.2f}"
    return f"{total:f}"


def _holds(column: Column, number: Decimal) -> bool:
    if bits := _INTEGER_BITS.get(column.base):
        return bool(-(2**bits) <= number < 2**bits)
    if layout := _FLOAT_FORMATS.get(column.base):
        try:
            (nearest,) = struct.unpack(layout, struct.pack(layout, float(number)))
        except OverflowError:
            return False
        return math.isfinite(nearest) and Decimal(nearest) == number
    if column.base == "money":
        return number.copy_abs() < 2**63 // 100
    digits = _DIGITS.fullmatch(column.type)
    return not digits or not number or number.adjusted() < int(digits[1]) - int(digits[2])
