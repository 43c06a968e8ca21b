import json

import pytest

from statewatch.core.errors import BadInput
from statewatch.reliability.attempts import Attempt
from statewatch.reliability.results import read_results
from statewatch.reliability.tasks import read_tasks

EXPECTED = [
    Attempt("café", True, "m", None, 0.5),
    Attempt("7", False, "m", None, 1234.25),
    Attempt("7", True, None, None, None),
]
CSV = "task,passed,model,cost_usd\ncafé,true,m,0.5\n7,false,m,1234.25\n7,true,,\n"
RECORDS = [
    {"task": "café", "passed": True, "model": "m", "cost_usd": 0.5},
    {"task": 7, "passed": 0, "model": "m", "cost_usd": "1234.25"},
    {"Task": 7.0, "PASSED": "yes", "cost_usd": None, "other": {"a": [1]}},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)

SAME = {
    "plain.csv": CSV,
    "bom.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "utf16.txt": CSV.replace(",", "\t").encode("utf-16"),
    "windows.csv": CSV.encode("cp1252"),
    "german.csv": "sep=;\nTask;Passed;Model;Cost (USD)\ncafé;WAHR;m;0,5\n7;FALSCH;m;1.234,25\n7;1",
    "title.csv": "Results, by task\n\n" + CSV.replace("\n7", "\n,,,\n\n7") + "\n \n",
    "quoted.csv": '"PASSED", "Task",model,cost_usd,\n'
    'Yes,cafe\u0301 ,m,$0.50,\nno,7,m,"$1,234.25"\n1,7',
    "joined.csv": CSV.replace("\n7,true", "\ntask,passed,model,cost_usd\n7,true"),
    "notes.csv": CSV.replace("cost_usd", "cost_usd,note").replace(",,\n", ',,,"two\nlines"\n'),
    "sheet.csv": "Task ID;Passed;Model;Cost USD\ncafé;Yes;m;0,5\n7;No;m;1234,25\n7;Yes",
    "ids.jsonl": LINES.replace('"task"', '"taskId"'),
    "both.csv": "task_id," + CSV.replace("\n", "\n1,", 3),
    "plain.jsonl": LINES,
    "bom.jsonl": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "misnamed.csv": LINES,
    "python.jsonl": LINES.replace("null", "NaN"),
    "list.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_same_attempts(write, name):
    assert read_results(write(name, SAME[name])) == EXPECTED


@pytest.mark.parametrize(
    ("delimiter", "amounts", "costs"),
    [
        (",", ["1.234"], [1.234]),
        (";", ["1,234"], [1.234]),
        (";", ["0,125", "1.234"], [0.125, 1234]),
        (",", ['"1,234"', "0.5"], [1234, 0.5]),
        (",", ['"1,234"', '"0,5"'], [1.234, 0.5]),
        (";", ["1,5E-03", "n/a", "2 USD"], [0.0015, None, 2]),
    ],
)
def test_the_other_amounts_tell_a_decimal_mark_from_a_thousands_mark(
    write, delimiter, amounts, costs
):
    rows = [("task", "passed", "cost_usd"), *(("a", "1", amount) for amount in amounts)]
    path = write("costs.csv", "\n".join(map(delimiter.join, rows)))
    assert [attempt.cost_usd for attempt in read_results(path)] == costs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("task,passed\n", "holds no attempts"),
        ("task,reward\na,1\n", "no header row with the columns `task` and `passed`"),
        ("task,passed,Passed\na,1,0\n", ":1: two fields are named `passed`"),
        ("Title\ntask,passed\na,1\n\nb,maybe\n", ":5: `passed` is 'maybe'"),
        ("task,passed\na,\n", ":2: `passed` is missing"),
        ("task,passed\n,1\n", ":2: `task` is missing"),
        ("task,passed,cost_usd\na,1,0,25\n", ":2: the row has 4 fields"),
        ('task,passed,cost_usd\na,1,"1,234"\n', ":2: `cost_usd` is '1,234', which may mean"),
        ("task,passed,cost_usd\na,1,-2\n", ":2: `cost_usd` is '-2'"),
        ("task,passed,cost_usd\na,1,2 €\n", ":2: `cost_usd` is '2 €'"),
        ('task,passed,note\na,1,"oops\nb,0,x\n', ":2: a quote opens here"),
        ('{"task": "a", "passed": true}\n{"task": "b", "pas', ":2: this record is not valid JSON"),
        ('[\n{"task": "a", "passed": true},\n', "never closed"),
        ('{"task": "a", "passed": 0.5}', ":1: `passed` is '0.5'"),
        ('{"task": ["a"], "passed": true}', "must be text"),
        ('{"task": "a", "passed": true, "cost_usd": true}', "`cost_usd` is 'True'"),
        ('{"task": "a", "passed": true}\n3', ":2: expected an object"),
        (b"PK\x03\x04...", "damaged or cut off"),
        (b"\x89PNG\r\n\0\0\0", "is not text"),
    ],
)
def test_what_cannot_be_read_is_named(write, content, message):
    with pytest.raises(BadInput) as raised:
        read_results(write("results", content))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        "Run 3\nCase #;Task;Passed;Final verdict;LLM\na;Refund it;yes;fail;m",
        '{"case": "a", "task": "Refund it", "passed": true, "final_verdict": false, "llm": "m"}',
    ],
)
def test_mapped_columns_replace_those_with_the_fields_names(write, content):
    mappings = ["task=Case #", "Passed = Final verdict", "model=llm"]
    assert read_results(write("results", content), mappings) == [Attempt("a", False, "m")]


@pytest.mark.parametrize(
    ("mappings", "message"),
    [
        (["passed"], "Write FIELD=NAME"),
        (["ok=passed"], "the fields are task, passed"),
        (["model=llm", "workflow=llm"], "repeats"),
        (["passed=outcome"], "--column takes `passed` from `outcome`"),
        (["passed=score"], ":2: `passed` is '0.5'"),
        (["model=lmm"], "has no column `lmm`"),
    ],
)
def test_a_mapping_that_does_not_fit_is_named(write, mappings, message):
    with pytest.raises(BadInput) as raised:
        read_results(write("results.csv", "task,passed,llm,score\na,1,m,0.5"), mappings)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", '{"task": "a", "params": {"id": 1}}\n{"task": 2, "workflow": "own"}'),
        ("t.json", '[{"task": "a", "params": {"id": 1}},\n {"id": 2, "workflow": "own"}]'),
        ("t.yaml", "- task: a\n  params: {id: 1}\n- task: 2\n  workflow: own\n"),
        ("t.csv", 'Task;Workflow;Params\na;;"{""id"": 1}"\n2;own;\n'),
    ],
)
def test_tasks_in_each_form(write, name, content):
    assert [task.opening for task in read_tasks(write(name, content), "given", "m")] == [
        {"task": "a", "workflow": "given", "model": "m", "params": {"id": 1}},
        {"task": "2", "workflow": "own", "model": "m"},
    ]


def test_tasks_as_plain_names(write):
    path = write("tasks.txt", "# smoke\nrefund, late\n\ncancel\n")
    assert [task.name for task in read_tasks(path, "w", None)] == ["refund, late", "cancel"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"task": "a"}', ":1: the task has no `workflow`"),
        ('{"workflow": "w"}', ":1: `task`, the task's name, is missing"),
        ('{"task": "a", "workflow": "w", "expects": []}', "did you mean `expect`"),
        ('{"task": "a", "workflow": "w", "params": [1]}', "`params` must be an object"),
        ('{"task": "a", "workflow": "w"}\n{"task": "a", "workflow": "w"}', ":2: task 'a' is also"),
    ],
)
def test_a_bad_task_is_named(write, content, message):
    with pytest.raises(BadInput) as raised:
        read_tasks(write("tasks.jsonl", content), None, None)
    assert message in str(raised.value)
