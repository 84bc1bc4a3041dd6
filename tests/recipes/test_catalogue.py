import importlib.metadata
import re

import jaxrl_lm
from jaxrl_lm.cli import main
from tests.helpers import ROOT


def test_a_method_gives_its_paper(capsys):
    assert main(["methods", "--bibtex", "dpo"]) == 0
    entry = capsys.readouterr().out
    assert entry.count("@") == 1 and "{2305.18290}" in entry and "author = {Rafael Rafailov and Archit Sharma" in entry


def test_every_entry_is_whole_and_belongs_to_its_method(capsys):
    assert main(["methods", "--bibtex"]) == 0
    keys = re.findall(r"@misc\{(\w+),", capsys.readouterr().out)
    assert len(keys) == len(set(keys)) > 90
    assert all(x["bibtex"] for x in jaxrl_lm.methods() if "arXiv" in (x["paper"] or ""))
    for method, entry in ((x, y) for x in jaxrl_lm.methods() if x["bibtex"] for y in x["bibtex"].split("\n\n")):
        fields = dict(re.findall(r"^  (\w+) = \{(.+)\},$", entry, re.MULTILINE))
        assert fields.keys() == {"title", "author", "year", "eprint", "archivePrefix"}, entry
        assert entry.isascii() and entry.count("{") == entry.count("}") and not re.search(r"(?<!\\)[&%#]", entry)
        assert fields["eprint"] in method["paper"] and fields["year"] == "20" + fields["eprint"][:2], entry


def test_a_method_without_a_checked_entry_says_so(capsys):
    name = next(x["name"] for x in jaxrl_lm.methods() if not x["bibtex"])
    assert main(["methods", "--bibtex", name]) == 1 and "no checked entry" in capsys.readouterr().err


def test_the_citation_file_has_this_version():
    assert f"\nversion: {importlib.metadata.version('jaxrl-lm')}\n" in (ROOT / "CITATION.cff").read_text()
