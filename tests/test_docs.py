import re
import shlex
from pathlib import Path

import pytest

from freqdg.cli.parser import build_parser
from freqdg.training.methods import default_settings
from freqdg.training.settings import load_config, recipe_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, code) for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    assert found
    return [pytest.param(code, id=f"{page.stem}-{i}") for i, (page, code) in enumerate(found)]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run_and_their_assertions_hold(code):
    exec(code, {"__name__": __name__})


@pytest.mark.parametrize("code", blocks("toml"))
def test_recipe_examples_load(code, tmp_path):
    (tmp_path / "recipe.toml").write_text(code)
    assert load_config(str(tmp_path / "recipe.toml"), {}).data == str(tmp_path / "PACS")


def test_documented_commands_parse():
    lines = [line for block in blocks("sh") for line in block.values[0].replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("freqdg ")]
    assert len(commands) > 5
    for command in commands:
        assert build_parser().parse_args(command).command == command[0]


def test_every_setting_and_recipe_is_documented():
    page = (ROOT / "docs/training.md").read_text()
    assert [name for name in (*default_settings(), *recipe_names()) if f"`{name}`" not in page] == []
