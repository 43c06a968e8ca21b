"""One name for one thing."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "statewatch"

# Programs import these from the client, where they are the caller's view of the core's types.
RELEASED = {
    "client/runs.py": {"Call", "Ending", "ErrorClass", "Run"},
    "client/transport.py": {"Document"},
}


def type_names(source):
    """Classes, and aliases: the names in CamelCase that a module assigns."""
    module = ast.parse(source)
    names = {node.name for node in ast.walk(module) if isinstance(node, ast.ClassDef)}
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                if name.lstrip("_")[:1].isupper() and not name.isupper():
                    names.add(name)
    return names


def test_classes_and_aliases_count_as_types():
    source = "class A: ...\nRows = list\n_Key: TypeAlias = str\nLIMIT = 1\nlog = None"
    assert type_names(source) == {"A", "Rows", "_Key"}


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        file = path.relative_to(PACKAGE).as_posix()
        excused = RELEASED.get(file, set())
        for name in type_names(path.read_text()) - excused:
            places[name].append(file)
    assert "Run" in places
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
