"""Every page names only commands, options, files and headings that exist."""

import re
import shlex

import pytest

from gotl.cli.commands import COMMANDS, GROUPS
from support.manual import DOCS, FENCED, headings, options_of

PAGES = [DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# The firmware's name, and labels in the derivation of keys.
NOT_COMMANDS = {"gotl bridge", "gotl 1 key id", "gotl 2 psk", "gotl 2"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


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
    return [anchor for anchor, _, _ in headings(page.read_text())]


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


@pytest.mark.parametrize("page", PAGES[2:], ids=lambda page: page.name)
def test_no_heading_stands_twice(page):
    assert len(anchors(page)) == len(set(anchors(page)))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/\S+\.md)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(DOCS.parent / page for page in listed) == PAGES[2:]


def test_pages_that_code_and_units_name_exist():
    kinds = {".py", ".c", ".h", ".toml", ".service", ".conf", ".yml"}
    folders = ("protocol", "daemon", "models", "firmware", "deploy", "tests")
    files = [file for folder in folders for file in (DOCS.parent / folder).rglob("*") if file.suffix in kinds]
    named = {page for file in files for page in re.findall(r"docs/([\w/]+\.md)", file.read_text())}
    assert named
    assert [page for page in named if not (DOCS / page).exists()] == []
