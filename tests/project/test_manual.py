"""The manual is in step with the code, and with itself."""

import re
from pathlib import Path

import pytest

from statewatch.config.loading import load_settings
from statewatch.policy import parse_policies
from tools.write_reference import FOLDER, PARTS, filled

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SETTINGS = (FOLDER / "settings.md").read_text()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_the_generated_reference_is_current():
    pages = [path.read_text() for path in FOLDER.glob("*.md")]
    assert set(re.findall(r"<!-- generated: (.+?) -->", "".join(pages))) == set(PARTS)
    assert [filled(page) for page in pages] == pages, "run `make reference`"


@pytest.mark.parametrize(
    "page", [*MANUAL, *sorted(ROOT.glob("policies/*/README.md"))], ids=lambda page: page.name
)
def test_its_links_lead_somewhere(page):
    assert [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_leads_to_every_page():
    assert set(MANUAL[1:]) <= {target for target, _ in links(MANUAL[0])}


def test_each_page_that_the_code_names_exists():
    sources = [
        path for folder in ("statewatch", "benchmarks") for path in ROOT.glob(f"{folder}/**/*.py")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_writing_out_the_default_limits_changes_nothing(tmp_path):
    stated = re.findall(r"^\| `(\w+: .+?)`", SETTINGS.partition("## Limits")[2], re.M)
    (tmp_path / "statewatch.yaml").write_text(f"ledger: x\nlimits: {{{', '.join(stated)}}}")
    limits = load_settings(tmp_path / "statewatch.yaml", {}, {}).limits
    assert limits.model_fields_set == set(type(limits).model_fields)
    assert limits.model_dump() == type(limits)().model_dump()


def test_the_example_settings_load(tmp_path):
    (tmp_path / "statewatch.yaml").write_text(re.search(r"```yaml\n(.*?)```", SETTINGS, re.S)[1])
    settings = load_settings(tmp_path / "statewatch.yaml", {}, {"STATEWATCH_LEDGER": "x"})
    assert (settings.limits.idle_seconds, settings.policies) == (600, [tmp_path / "policies"])


def test_the_readmes_policy_loads():
    example = re.search(r"```yaml\n(.*?)```", MANUAL[0].read_text(), re.S)[1]
    assert parse_policies([example]).workflows == {"cancellation"}
