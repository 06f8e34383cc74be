"""The manual's links lead somewhere, and its commands and options exist."""

import re
import shlex

import typer

from drive_leo.apps.cli import app
from tests.places import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_has_its_file_and_heading():
    links = [(page, to) for page in PAGES for to in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert len(links) > 50

    def leads_somewhere(page, link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_every_command_shown_has_the_options_that_it_is_given():
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"^drive-leo (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE)
    ]
    assert len(lines) > 50
    program, unknown = typer.main.get_command(app), []
    for line in lines:
        command, words = program, shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for each in command.params for name in (*each.opts, *each.secondary_opts)} | {"--help"}
        unknown += [
            (line, word) for word in words if word.startswith("--") and word.split("=")[0] not in known
        ]
    assert unknown == []
