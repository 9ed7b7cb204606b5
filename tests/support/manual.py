"""The examples of the manual, so that tests run what readers copy."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path

import typer

from gotl.cli.commands import COMMANDS

DOCS = Path(__file__).parents[2] / "docs"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@cache
def options_of(name):
    module, _, function = COMMANDS[name][0].partition(":")
    app = typer.Typer(add_completion=False)
    app.command()(getattr(import_module(module), function))
    parameters = typer.main.get_command(app).params
    return {"--help", *(option for each in parameters for option in each.opts + each.secondary_opts)}


def headings(text):
    """The anchor, level and position of each heading."""
    prose = FENCED.sub(lambda block: " " * len(block[0]), text)
    return [
        (re.sub(r"[^\w\- ]", "", found[2].lower()).replace(" ", "-"), len(found[1]), found.start())
        for found in re.finditer(r"^(#+) (.*)", prose, re.MULTILINE)
    ]


def code_blocks(place, language=""):
    """Those of a page, or with `page#anchor` of one section and its subsections."""
    page, _, anchor = place.partition("#")
    text = (DOCS / page).read_text()
    if anchor:
        [(level, start)] = [(level, at) for name, level, at in headings(text) if name == anchor]
        ends = [at for _, other, at in headings(text) if at > start and other <= level]
        text = text[start : min(ends, default=None)]
    return [block for kind, block in FENCED.findall(text) if kind == language]
