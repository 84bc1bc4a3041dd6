"""Finds the local files that a run needs, and says what they are called on the workers."""

import dataclasses
import glob
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxrl_lm.config import DATA, FUNCTION, MODEL, find_key, flatten, parse_value, resolve
from jaxrl_lm.data import find_files
from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._imports import follow
from jaxrl_lm.recipes import get_config

_ELSEWHERE = ("gs://", "hf:", "tfds:")


@dataclasses.dataclass(frozen=True)
class Luggage:
    config: ConfigDict  # As it is here.
    recipe: str  # As the workers call it.
    settings: Mapping[str, str]  # The same.
    files: Mapping[Path, Path]  # By place under the workers' current folder.
    import_roots: Sequence[Path]  # Those of these places that belong on Python's path.
    libraries: Sequence[str]


def load_config(recipe: str, settings: Mapping[str, str]) -> ConfigDict:
    return resolve(get_config(recipe), {key: parse_value(key, text) for key, text in settings.items()}, get_config)


def place(path: str | os.PathLike[str]) -> Path:
    """What lies under the current folder keeps its place, and the rest keeps its neighbours."""
    full = _absolute(path)
    return full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else Path("_outside", *full.parts[1:])


def references(config: ConfigDict, mounted: str | None) -> Iterator[tuple[str, str, str]]:
    """Each local thing that a config names: the key, its kind (code, module, data, model or file) and its path."""
    for name, value in flatten(config).items():
        kind = key.kind if (key := find_key(name)) else None
        for text in _tools(value) if name == "env.tools" else [value]:
            text = os.fspath(text) if isinstance(text, os.PathLike) else text
            if not isinstance(text, str) or text.startswith(_ELSEWHERE):
                continue
            if mounted and Path(text).is_relative_to(mounted):
                continue
            if kind is FUNCTION or name.endswith(".fn") or (name == "env.tools" and ":" in text):
                source = text.rpartition(":")[0]
                yield name, "code" if source.endswith(".py") else "module", source
            elif kind is DATA:
                yield name, "data", text
            elif kind is MODEL and os.path.isdir(os.path.expanduser(text)):
                yield name, "model", text
            elif kind is None and os.path.isfile(os.path.expanduser(text)):  # An argument of a user's function.
                yield name, "file", text


def pack(recipe: str, settings: Mapping[str, str], include: Sequence[str], mounted: str | None) -> Luggage:
    on_path = {_absolute(x) for x in sys.path}  # Loading a recipe adds to it.
    config, settings = load_config(recipe, settings), dict(settings)
    files = [file for pattern in include for file in _included(pattern)]
    code, modules = [_existing(recipe, "The recipe")] if recipe.endswith(".py") else [], []
    for key, kind, path in dict.fromkeys(references(config, mounted)):  # Two tools may share a file.
        if kind == "module":
            modules.append(path)
            continue
        if kind == "model":  # Subfolders hold other formats or checkpoints.
            files += [x for x in _absolute(path).iterdir() if x.is_file() and not x.name.startswith(".")]
        else:
            found = [_existing(x, key) for x in (find_files(path) if kind == "data" else [path])]
            (code if kind == "code" else files).extend(found)
        # To override a recipe's function would clear its hyperparameters, so there only flags are rewritten.
        if not _stays(path) and (key in settings or kind != "code"):
            settings[key] = settings.get(key, path).replace(path, _name(path))
    folders = {Path.cwd(), *(x.parent for x in code)}
    imports = follow([*code, *(x for x in files if x.suffix == ".py")], modules, folders)
    roots = sorted(place(x) for x in imports.roots if x in on_path or x not in folders)
    places = {place(x): x for x in (*code, *files, *imports.files)}
    recipe = _name(recipe) if recipe.endswith(".py") else recipe
    return Luggage(config, recipe, settings, places, roots, sorted(imports.libraries))


def _tools(value: Any) -> Sequence[Any]:
    return value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else ()


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _stays(path: str) -> bool:
    return not path.startswith(("/", "~")) and ".." not in Path(path).parts


def _name(path: str) -> str:
    name = str(place(path))
    return f"./{name}" if name.startswith(("-", "~")) else name


def _existing(path: str, key: str) -> Path:
    if not (full := _absolute(path)).is_file():
        raise UserError(f"{key}: the file {path} does not exist here. If only the workers have it, give --mounted.")
    return full


def _included(pattern: str) -> list[Path]:
    """Of a folder, all but hidden files, which may hold credentials, and caches."""
    full = _absolute(pattern)
    matches = [full] if full.exists() else [Path(x) for x in glob.glob(str(full), recursive=True)]
    inner = (Path(x) for folder in matches for x in glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))
    if not (files := [x for x in (*matches, *inner) if x.is_file() and "__pycache__" not in x.parts]):
        raise UserError(f"--include {pattern} matches no file.")
    return files
