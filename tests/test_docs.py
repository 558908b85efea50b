import re
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol

DOCS = Path(__file__).parent.parent / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", sorted(filter(examples, DOCS.glob("*.md"))), ids=lambda p: p.name)
def test_the_examples_on_a_page_hold(page, capsys):
    code = "\n".join(examples(page))
    with ol.Simulator(2) as cluster:
        exec(code, {"np": np, "ol": ol, "cluster": cluster})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert [
        name for name in (*ol.__all__, *ol.optim.__all__, *ol.testing.__all__) if name not in manual
    ] == []


def test_the_tests_on_the_page_about_testing_pass(pytester):
    first = (DOCS / "testing.md").read_text().split("```python")[1].split("```")[0]
    pytester.makepyfile(test_model=first)
    pytester.runpytest("--oarlock-seeds=2").assert_outcomes(passed=4)
