"""What the manual points to exists: pages, headings, files and flags."""

import re
from importlib import import_module

import pytest
from manual import GUIDE, PAGES, blocks, commands, prose
from paths import ROOT

from maingrad.cli.flags import Parser

COMMANDS = ("train", "verify", "plan", "export", "report")
TORCHRUN_FLAGS = {"--max-restarts"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(read(page)), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", prose(read(page)))
    return [link for link in links if "://" not in link and not resolves(link)]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@pytest.fixture(scope="module")
def flags():
    """The flags of each command."""
    found = {}
    for name in COMMANDS:
        parser = Parser()
        import_module(f"maingrad.cli.{name}").add_flags(parser)
        found[name] = set(parser._option_string_actions)
    return found


@each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# 1. A `b`\n[good](#1-a-b) [heading](page.md#c) [file](d.md)\n```sh\n# c\n```\n")
    assert broken_links(page) == ["page.md#c", "d.md"]


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(([^)#]+)", read(PAGES[0]))
    assert set(PAGES[1:]) - {ROOT / link for link in linked} == set()


@each(PAGES)
def test_the_files_of_the_repository_that_a_page_names_exist(page):
    named = re.findall(
        r"(?<![\w/.-])(?:benchmarks|docs|examples|scripts|src|tests)/[\w./*-]*[\w*]", read(page)
    )
    assert [path for path in named if "PACKAGE" not in path and not any(ROOT.glob(path))] == []


@each(PAGES)
def test_the_commands_on_a_page_have_the_flags_that_it_gives_them(page, flags):
    scripts = (block.text for block in blocks(read(page)) if block.language == "sh")
    for words, line in commands("".join(scripts)):
        if found := re.search(rf"\bmaingrad ({'|'.join(COMMANDS)})\b(.*)", " ".join(words)):
            assert flags_in(found[2]) <= flags[found[1]], line


@each(GUIDE)
def test_the_flags_in_the_text_of_the_guide_exist(page, flags):
    assert flags_in(prose(read(page))) - TORCHRUN_FLAGS - set().union(*flags.values()) == set()
