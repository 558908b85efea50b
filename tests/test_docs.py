"""If the code has changed and a page has not, `python -m tests.manual` rewrites it."""

import re

import pytest

import oarlock as ol
from tests import manual
from tests.manual import DOCS

PAGES = sorted(DOCS.glob("*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_it_shows_the_true_output_and_signatures(page):
    if "import torch" in page.read_text("utf-8"):
        pytest.importorskip("torch", reason="needs PyTorch, which the extra `torch` has")
    assert page.read_text("utf-8") == manual.refreshed(page), "run `python -m tests.manual`"


def test_the_page_on_the_api_has_every_public_name_method_and_command():
    modules = {"": ol, "optim.": ol.optim, "random.": ol.random, "testing.": ol.testing}
    modules["nn."] = ol.nn
    modules["debug."] = ol.debug
    names = {prefix + name for prefix, module in modules.items() for name in module.__all__}
    names |= {f"oarlock {command}" for command in manual.COMMANDS}
    for kind in (ol.Cluster, ol.Simulator, ol.Pipeline, ol.Trainer):
        own = set(dir(kind)) - set(dir(ol.Cluster) if kind is ol.Simulator else ())
        names |= {f"{kind.__name__}.{name}" for name in own if not name.startswith("_")}
    listed = manual.entries((DOCS / "api.md").read_text("utf-8"))
    assert names - {*listed} == {"debug", "nn", "optim", "random", "testing"}


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", words).lower().replace(" ", "-") for words in headings]

    for page in [*PAGES, DOCS.parent / "README.md"]:
        prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for file, anchor in re.findall(r"]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


def test_the_tests_on_the_page_about_testing_pass(pytester):
    first = (DOCS / "testing.md").read_text().split("```python")[1].split("```")[0]
    pytester.makepyfile(test_model=first)
    pytester.runpytest("--oarlock-seeds=2").assert_outcomes(passed=4)


def test_the_test_in_the_readme_passes(pytester):
    pytester.makepyfile(test_model=manual.readme_example("import pytest"))
    pytester.runpytest("--oarlock-seeds=2").assert_outcomes(passed=2)
