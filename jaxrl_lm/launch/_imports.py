"""Follows the imports of the user's code without running it, so that those inside functions count too."""

import ast
import dataclasses
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from jaxrl_lm.errors import is_library


@dataclasses.dataclass
class Imports:
    files: set[Path] = dataclasses.field(default_factory=set)  # The user's own.
    roots: set[Path] = dataclasses.field(default_factory=set)  # The folders that those are imported from.
    libraries: set[str] = dataclasses.field(default_factory=set)  # Top-level modules of installed packages.


def follow(files: Iterable[Path], modules: Iterable[str], folders: Collection[Path]) -> Imports:
    """All that these files and modules import. `folders` are searched after Python's own path."""
    found, seen = Imports(), {"jaxrl_lm", "__main__", *sys.stdlib_module_names}
    queue = [*(name.partition(".")[0] for name in modules), *(name for file in files for name in _imported(file))]
    for name in queue:  # It grows.
        if name in seen or not name.isidentifier():
            continue
        seen.add(name)
        for place in _places(name, folders):
            if is_library(str(place)) or "dist-packages" in place.parts:
                found.libraries.add(name)
            elif sources := sorted(place.rglob("*.py")) if place.is_dir() else [place]:
                found.files.update(sources)
                found.roots.add(place.parent)
                queue += [other for source in sources for other in _imported(source)]
    return found


def _places(name: str, folders: Collection[Path]) -> list[Path]:
    """The file of a module, or the folders of a package."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    spec = spec or importlib.machinery.PathFinder.find_spec(name, [str(x) for x in folders])
    places = spec and (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location)
    return [Path(os.path.abspath(x)) for x in places or () if x and os.path.exists(x)]


def _imported(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # If the run needs this file, the rehearsal says so, with the line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
