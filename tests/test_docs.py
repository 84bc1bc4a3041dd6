"""The manual says what the code does, and its examples run."""

import doctest
import importlib
import os
import re
import sys
from pathlib import Path

import pytest

import jaxrl_lm
from jaxrl_lm.cli import main
from jaxrl_lm.config import KEYS
from jaxrl_lm.recipes import recipe_names
from tests.helpers import DISTILGPT2, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def test_the_manual_has_each_key_with_its_default():
    tables = "".join(re.findall(r"^\| Key \| Default \| Meaning \|\n(?:\|.*\n)+", TEXT + "\n", re.MULTILINE))
    rows = re.findall(r"^\| `([\w.]+)`( \*)? \| `(.*?)` \|", tables, re.MULTILINE)
    assert {name: (default, bool(star)) for name, star, default in rows} == {
        name: (str(key.default), key.may_change) for name, key in KEYS.items()
    }


@pytest.mark.parametrize("name", ["", *(f".{x}" for x in jaxrl_lm._MODULES)])
def test_public_names_exist_and_are_documented(name):
    module = importlib.import_module(f"jaxrl_lm{name}")
    for public in module.__all__:
        assert getattr(module, public).__doc__ and re.search(rf"[`.:]{public}[`(]", TEXT), public


@pytest.mark.parametrize(
    "name",
    [
        "answers._numbers",
        "estimators",
        "exact._check",
        "exact._problem",
        "losses._preference",
        "losses._supervised",
        "losses._trajectory",
        "mdp._reductions",
        "mdp._returns",
        "values",
    ],
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"jaxrl_lm.{name}"))
    assert attempted and not failed


def test_the_methods_page_is_what_the_command_prints_and_covers_every_recipe_and_loss(capsys):
    assert main(["methods", "--format", "markdown"]) == 0
    assert capsys.readouterr().out == (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    assert {x["name"] for x in jaxrl_lm.methods()} >= {*recipe_names(), *jaxrl_lm.losses.__all__}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    "is_whole", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.verify)]
)
def test_the_examples_run(gpt2, tmp_path, is_whole):
    """In order, in one folder, with a tiny model in place of distilgpt2. A block with a file name is saved as that."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    text = TEXT if is_whole else PAGES[0].read_text(encoding="utf-8")
    for language, name, code in re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        code = code.replace(DISTILGPT2, str(gpt2))
        if name:
            (tmp_path / name).write_text(code)
        elif language != "text" and not code.startswith("make "):
            run(
                [*{"sh": ("bash", "-ec"), "python": (sys.executable, "-c")}[language], code],
                cwd=tmp_path,
                env=environment,
            )
    made = {path.parent.name for path in tmp_path.glob("runs/*/model")}
    in_readme = {"dpo", "grpo", "hinge", "hinted", "notebook"}
    in_manual = {"weighted", "patient", "hpt", "reinforce", "oreo", "vas", "cispo", "scorer", "maze", "lora"}
    assert made == (in_readme | in_manual if is_whole else in_readme)
    assert (tmp_path / "credit.html").exists()
