"""Every page names only commands, options, files and headings that exist."""

import re
import shlex
from functools import cache
from importlib import import_module

import pytest
import typer

from gotl.cli.commands import COMMANDS, GROUPS
from support.manual import DOCS

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# The firmware's name, and labels in the derivation of keys.
NOT_COMMANDS = {"gotl bridge", "gotl 1 key id", "gotl 2 psk", "gotl 2"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def options_of(name):
    module, _, function = COMMANDS[name][0].partition(":")
    app = typer.Typer(add_completion=False)
    app.command()(getattr(import_module(module), function))
    parameters = typer.main.get_command(app).params
    return {"--help", *(option for each in parameters for option in each.opts + each.secondary_opts)}


def command_lines(text):
    """What follows `gotl` in shell blocks, at a console's prompt, and in code spans."""
    spans = re.findall(r"`([^`]+)`", FENCED.sub("", text))
    lines = [span.replace("\n", " ") for span in spans if span not in NOT_COMMANDS]
    for language, block in FENCED.findall(text):
        rows = block.replace("\\\n", " ").splitlines()
        if language == "console":
            lines += [row[2:] for row in rows if row.startswith("$ ")]
        elif language in ("sh", "bash", ""):
            lines += rows
    call = r"(?:^\s*(?:\S*bin/)?|[;&|] +|\b(?:time|until|sudo|sudo -u \S+) )gotl +((?:(?! [#|&>]|;).)+)"
    return [words for line in lines for words in re.findall(call, line)]


def faults_of(line):
    words = shlex.split(line.replace("[--", "--").replace("]", ""))
    if words[0] in ("--help", "--version", "COMMAND") or (words[0] in GROUPS and len(words) == 1):
        return []
    name = " ".join(words[: 1 + (words[0] in GROUPS)])
    if name not in COMMANDS:
        return [f"no command {name}"]
    options = [word.partition("=")[0] for word in words if word.startswith("--")]
    return [f"{name} has no {option}" for option in options if option not in options_of(name)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_wrong_commands_and_options_are_noticed():
    text = "`gotl stats`\n```sh\ngotl model show default \\\n  --nice  # --comment\n```\n"
    faults = [fault for line in command_lines(text) for fault in faults_of(line)]
    assert faults == ["no command stats", "model show has no --nice"]


@each_page
def test_commands_and_options_exist(page):
    assert [fault for line in command_lines(page.read_text()) for fault in faults_of(line)] == []


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
