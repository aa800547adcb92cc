"""The manual's examples run, its commands parse and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import megatron_kernels as mk
from megatron_kernels.cli.main import COMMANDS, command_parser
from megatron_kernels.ops import launch_counts

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
API = ROOT / "docs/api.md"
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", API], ids=lambda page: page.name)
def test_the_python_examples_run_on_kernels(page):
    launch_counts.clear()
    with mk.use_backend("cuda-emulated"):
        exec("\n".join(blocks(page, "python")), {})
    assert {backend for backend, _ in launch_counts} == {"cuda-emulated"}


def test_every_public_name_is_documented_and_every_op_has_an_example():
    manual, examples = API.read_text(), "".join(blocks(API, "python"))
    for name in mk.__all__:
        is_op = getattr(getattr(mk, name), "__module__", "").startswith("megatron_kernels.ops.")
        assert re.search(rf"mk\.{name}\b", examples if is_op else manual), name


@every_page
def test_the_commands_parse(page):
    script = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    pattern = rf"megatron[-_]kernels\"? +({'|'.join(COMMANDS)})\b([^\n|>]*)"
    for command, arguments in re.findall(pattern, script):
        _, unknown = command_parser(command).parse_known_args(shlex.split(arguments, comments=True))
        assert not unknown


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_every_option(command):
    manual = (ROOT / "docs/reference.md").read_text()
    options = set(command_parser(command)._option_string_actions) - {"-h", "--help"}
    assert [name for name in options if not re.search(rf"`{name}[` ]", manual)] == []


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_imports_run_down_the_architectures_diagram():
    diagram = blocks(ROOT / "docs/architecture.md", "text")[0].splitlines()
    depths = {name: i for i, line in enumerate(diagram) for name in re.findall(r"(\w+)/[ ,]", line)}
    for path in (ROOT / "megatron_kernels").glob("*/**/*.py"):
        folder = path.relative_to(ROOT).parts[1]
        imports = re.findall(r"from megatron_kernels(?:\.(\w+)| import (.*))", path.read_text())
        named = {name for found in imports for name in re.findall(r"\w+", " ".join(found))}
        assert all(depths[name] >= depths[folder] for name in named & depths.keys()), path
