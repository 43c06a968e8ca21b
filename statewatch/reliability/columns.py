"""Which of a file's columns hold the fields of an attempt: `--column FIELD=NAME`."""

from collections.abc import Iterable

from statewatch.core.errors import BadInput
from statewatch.reliability.files import FieldNames, plain_name

FIELDS = ("task", "passed", "model", "workflow", "cost_usd")

_OTHER_TASK_NAMES = ("task_id", "taskid", "task_name")  # where no column is named `task`


class Columns:
    def __init__(self, mappings: Iterable[str]) -> None:
        self._chosen: dict[str, str] = {}  # each mapped field's column, by its plain name
        self._found: set[str] = set()  # the mapped fields whose column was seen
        for text in mappings:
            field, _, column = map(plain_name, text.partition("="))
            if field not in FIELDS or not column:
                raise BadInput(
                    f"Cannot read --column {text!r}. Write FIELD=NAME, such as passed=Outcome; "
                    f"the fields are {', '.join(FIELDS)}."
                )
            if field in self._chosen or column in self._chosen.values():
                raise BadInput(f"--column {text!r} repeats a field or a column.")
            self._chosen[field] = column

    @property
    def advice(self) -> str:
        """For an error about a field that was not found or not understood."""
        if not self._chosen:
            return "To read another column, pass --column FIELD=NAME."
        chosen = ", ".join(f"`{field}` from `{column}`" for field, column in self._chosen.items())
        return f"--column takes {chosen}."

    def rename(self, names: FieldNames) -> FieldNames:
        # A column named after a mapped field gives way to the chosen one.
        new_names = dict.fromkeys(self._chosen, "")
        for field, column in self._chosen.items():
            new_names[column] = field
            if column in names:
                self._found.add(field)
        unclaimed = [name for name in names if name not in new_names]
        if "task" not in self._chosen and "task" not in unclaimed:
            present = [name for name in _OTHER_TASK_NAMES if name in unclaimed]
            if present:
                new_names[present[0]] = "task"
        return tuple(new_names.get(name, name) for name in names)

    def refuse_unused(self, file_name: str) -> None:
        """A misspelt `model=` would otherwise pool all models without a word."""
        for field, column in self._chosen.items():
            if field not in self._found:
                raise BadInput(f"{file_name} has no column `{column}` to read `{field}` from.")
