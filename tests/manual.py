"""Brings docs/ up to date with the code: `python -m tests.manual`.

It rewrites what the examples print, the signatures in api.md, and the list in numpy.md.
"""

import functools
import inspect
import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import typer

import oarlock as ol
from oarlock.cli.commands import app

DOCS = Path(__file__).parent.parent / "docs"
COMMANDS = typer.main.get_command(app).commands

# An example, and the block right after it that shows what it prints.
_EXAMPLE = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)
_FIRST_CELL = re.compile(r"^\| (`.*?`) \|", re.MULTILINE)


def with_output(text):
    """Runs a page's examples in turn, with `np`, `ol` and a `cluster` of two simulated devices."""

    def run(example):
        with redirect_stdout(io.StringIO()) as output:
            exec(example[2], names)
        printed = "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())
        return example[1] + (printed and f"\n```text\n{printed}```\n")

    with ol.Simulator(2) as cluster:
        names = {"np": np, "ol": ol, "cluster": cluster}
        return _EXAMPLE.sub(run, text)


def readme_example(words):
    """The first that has these words."""
    examples = _EXAMPLE.findall((DOCS.parent / "README.md").read_text("utf-8"))
    return next(code for _, code in examples if words in code)


def entries(text):
    """The names in the first column of api.md, such as `Trainer.step` and `oarlock run`."""
    spans = (span for cell in _FIRST_CELL.findall(text) for span in cell.split("`")[1::2])
    return [_name_in(span) for span in spans]


def with_signatures(text):
    def cell(row):
        return re.sub(r"`(.*?)`", lambda span: f"`{_signature(_name_in(span[1]))}`", row[0])

    return _FIRST_CELL.sub(cell, text)


def _name_in(span):
    return re.match(r"(oarlock )?[\w.]+", span)[0]


def _signature(name):
    if name.startswith("oarlock "):
        return " ".join([name, *_usage(COMMANDS[name.split()[1]])])
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, ol)
    if _is_attribute(owner, last):
        return name
    thing = getattr(owner, last)
    is_class = inspect.isclass(thing)
    if not callable(thing) or (is_class and not _is_made_by_users(thing)):
        return name
    formal = inspect.signature(thing).parameters.values()
    bare = [
        p.replace(annotation=p.empty, default=_shown(p.default)) for p in formal if p.name != "self"
    ]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def _is_attribute(owner, name):
    """Of each instance, where the class may not show it."""
    if not inspect.isclass(owner) or callable(getattr(owner, name, None)):
        return False
    ours = [base for base in owner.__mro__ if base.__module__.startswith("oarlock")]
    mention = re.compile(rf"self\.{name}\b|^    {name}:", re.MULTILINE)
    return hasattr(owner, name) or any(mention.search(inspect.getsource(base)) for base in ours)


def _is_made_by_users(kind):
    results = (
        ol.Session,
        ol.Profile,
        ol.Report,
        ol.Ranking,
        ol.Timeline,
        ol.VarHandle,
        ol.DummyVarHandle,
    )
    return kind not in results and not issubclass(kind, Exception)


class _Source(str):
    __repr__ = str.__str__


def _shown(default):
    if default is inspect.Parameter.empty:
        return default
    if inspect.isclass(default):
        return _Source(default.__name__)
    if type(default) is float and default > 1e6:
        return _Source(f"{default:g}")
    return _Source("...") if len(repr(default)) > 20 or repr(default)[0] == "<" else default


def _usage(command):
    for option in (p for p in command.params if p.param_type_name == "option"):
        flag = (option.secondary_opts or option.opts)[0]
        yield f"[{flag}]" if option.is_flag else f"[{flag} {option.metavar or '…'}]"
    for argument in (p for p in command.params if p.param_type_name == "argument"):
        word = argument.metavar or argument.name.upper()
        yield word if argument.required else f"[{word}...]"


def refreshed(page):
    text = page.read_text("utf-8")
    return with_signatures(text) if page.name == "api.md" else with_output(text)


if __name__ == "__main__":
    from tests.graph import numpy_page

    (DOCS / "numpy.md").write_text(numpy_page.text(), "utf-8")
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page), "utf-8")
