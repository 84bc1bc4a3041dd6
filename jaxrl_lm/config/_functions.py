"""Loads the user's functions by name, and tells whether one has been edited."""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl_lm.errors import UserError, describe_failure, did_you_mean, is_library


def load_function(spec: Any, key: str) -> Callable[..., Any]:
    """The function that `FILE.py:NAME` or `module:NAME` names, or `spec` itself if it is one."""
    if callable(spec):
        return spec
    place, _, name = spec.rpartition(":") if isinstance(spec, str) else ("", "", "")
    if not place or not name:
        raise UserError(f"{key} must be FILE.py:NAME or module:NAME, not {spec!r}.")
    module = _load_module(place, key)
    if not callable(fn := getattr(module, name, None)):
        raise UserError(f"{key}: {place} has no function {name}.{did_you_mean(name, dir(module))}")
    return fn


def _load_module(place: str, key: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    is_file = place.endswith(".py")
    if is_file and not path.is_file():
        raise UserError(f"{key}: the file {place} does not exist.")
    if (folder := str(path.parent) if is_file else os.getcwd()) not in sys.path:
        sys.path.append(folder)  # So that the user's modules can import their neighbours.
    try:
        return _run_file(path, path.read_bytes()) if is_file else importlib.import_module(place)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key}: importing {place} raised {describe_failure(error)}") from error


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Runs a file once, however many functions it gives, and again after it has been edited."""
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def function_name(spec: Any) -> str:
    """A name for messages and records. It leaves out private modules, which a later version may rearrange."""
    if isinstance(spec, str):
        return spec
    fn = _innermost(spec)
    module = getattr(fn, "__module__", None) or "builtins"
    if module in sys.modules and getattr(sys.modules[module], "__spec__", True) is None and module != "__main__":
        module = os.path.basename(sys.modules[module].__file__ or module)
    return f"{module.split('._')[0]}:{fn.__qualname__}"


def _innermost(fn: Any) -> Any:
    """The function or class whose source defines a callable."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return fn if hasattr(fn, "__qualname__") else type(fn)


def code_fingerprint(fn: Callable[..., Any]) -> str | None:
    """A digest of a user's function, of what it uses from its own file, and of the plain values it was built with.

    Comments and formatting do not count. Library code, which changes with each release, and code without source, give
    None. Runs store this digest, so it must stay as it is. `source_digests` covers the rest of the user's files.
    """
    target = _innermost(fn)
    try:
        if is_library(inspect.getfile(target)):
            return None
        trees: list[ast.AST] = [ast.parse(textwrap.dedent(inspect.getsource(target)))]
    except (OSError, TypeError, SyntaxError):
        return None
    if target.__name__ == "<lambda>":  # Its source is the whole line that it stands in.
        trees = [node for node in ast.walk(trees[0]) if isinstance(node, ast.Lambda)]
    unseen: list[ast.stmt] = []
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # A notebook has no file.
        unseen = ast.parse(inspect.getsource(sys.modules.get(target.__module__))).body  # type: ignore[arg-type]
    for tree in trees:  # The list grows as definitions are found.
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        trees += [statement for statement in unseen if _defines(statement) & used]
        unseen = [statement for statement in unseen if statement not in trees]

    values = [cell.cell_contents for cell in getattr(target, "__closure__", None) or ()]
    values = [x for x in values if not isinstance(x, list | dict)]  # In a closure these are mostly caches and logs.
    while isinstance(fn, functools.partial):
        values, fn = [*values, *fn.args, *fn.keywords.values()], fn.func
    # A class's own attributes are in its source, apart from those that say where that is.
    if not (inspect.isfunction(owner := getattr(fn, "__self__", fn)) or inspect.isclass(owner)):
        values += getattr(owner, "__dict__", {}).values()
    parts = [*map(ast.unparse, trees), *(repr(x) for x in values if _is_plain(x))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _is_plain(x: Any) -> bool:
    if isinstance(x, dict | list | tuple):
        return all(map(_is_plain, x.items() if isinstance(x, dict) else x))
    return x is None or isinstance(x, int | float | str)


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return set()
