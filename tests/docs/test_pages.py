"""The pages against the code, without building or running them."""

import re
import shlex

import pytest
from typer.main import get_command

from segrely.app.cli import app
from tests.docs.pages import DOCS, PAGES, ROOT, blocks_of

COMMAND = get_command(app)


def commands_under(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, (*words, name))
        else:
            yield (*words, name), command


COMMANDS = dict(commands_under(COMMAND))


def options_of(command):
    return {name for each in command.params for name in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_on_a_page_exist_with_their_options(page):
    scripts = [
        block.text.replace("\\\n", " ") for block in blocks_of(page) if block.language == "sh"
    ]
    lines = [line for script in scripts for line in script.splitlines()]
    for line in lines + re.findall(r"`(segrely [^`]+)`", page.read_text()):
        if not line.startswith("segrely "):
            continue
        words = shlex.split(line, comments=True)[1:]
        if words in (["--help"], ["benchmark"]):
            continue
        command = COMMANDS.get(tuple(words[:1])) or COMMANDS.get(tuple(words[:2]))
        assert command, line
        given = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert given <= options_of(command) | {"--help"}, line


def test_the_table_of_commands_has_each_under_its_job_in_the_help(cli):
    sections = (DOCS / "commands.md").read_text().split("\n## ")
    tables = {section.partition("\n")[0]: section for section in sections}
    _, shown, _ = cli("--help")
    for words in COMMANDS:
        job = COMMAND.commands[words[0]].rich_help_panel
        assert f"| `segrely {' '.join(words)}" in tables[job]
        assert job in shown


def test_the_index_lists_every_page():
    names = re.findall(r"^(?:\w+ <)?([a-z/-]+)>?$", (DOCS / "index.md").read_text(), re.MULTILINE)
    assert {DOCS / f"{name}.md" for name in names} == set(PAGES[1:]) - {DOCS / "index.md"}


def test_the_source_that_the_architecture_names_exists():
    named = re.findall(r"`((?:\w+/)+[\w.]*)`", (DOCS / "architecture.md").read_text())
    tops = [ROOT, *ROOT.glob("*/segrely")]
    assert named
    assert [name for name in named if not any((top / name).exists() for top in tops)] == []


def test_the_pages_that_the_source_names_exist():
    sources = [path for path in ROOT.glob("*/segrely/**/*") if path.suffix in (".py", ".html")]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).is_file()] == []
