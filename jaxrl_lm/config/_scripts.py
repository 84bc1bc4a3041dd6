"""Tells a script's or recipe's code from the settings in it that another seed, or a resumed run, may change."""

import ast
from typing import Any

from jaxrl_lm.config._keys import may_change

# For the functions that start runs, the arguments that say where these go and which of them there are.
_ARGUMENTS = {"train": {1: "workdir"}, "sweep": {0: "recipes", 1: "workdir", 2: "over"}}


def without_run_settings(tree: ast.Module) -> ast.AST:
    """The file without its steps, seed, work directory and the like, if it is a recipe or starts a run."""
    is_recipe = any(isinstance(x, ast.FunctionDef) and x.name == "get_config" for x in tree.body)
    starts_run = any(isinstance(x, ast.Call) and _called(x) in _ARGUMENTS for x in ast.walk(tree))
    names_us = any("jaxrl_lm" in ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom))
    return _Remover().visit(tree) if names_us and (is_recipe or starts_run) else tree


class _Remover(ast.NodeTransformer):
    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        kept = [i for i, key in enumerate(node.keys) if not (isinstance(key, ast.Constant) and _is_setting(key.value))]
        node.keys, node.values = [node.keys[i] for i in kept], [node.values[i] for i in kept]
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        """Removes `config.steps = ...`, `settings["steps"] = ...` and `STEPS = 10`."""
        match node:
            case ast.Assign(targets=[ast.Attribute() as target]) if not ast.unparse(target).startswith("self."):
                key: Any = ast.unparse(target).partition(".")[2]
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant() as index)]):
                key = index.value
            case ast.Assign(targets=[ast.Name() as name], value=ast.Constant()):
                key = name.id.lower()
            case _:
                key = None
        return None if _is_setting(key) else self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        if ast.unparse(node.target) == "seed":
            node.iter = ast.Constant(None)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        arguments = _ARGUMENTS.get(_called(node), {})
        node.args = [x for i, x in enumerate(node.args) if i not in arguments]
        node.keywords = [x for x in node.keywords if x.arg not in arguments.values()]
        if _called(node) in ("dict", "update"):
            node.keywords = [x for x in node.keywords if not _is_setting(x.arg)]
        return self.generic_visit(node)


def _called(node: ast.Call) -> str:
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")


def _is_setting(key: Any) -> bool:
    return isinstance(key, str) and (key in ("seed", "workdir") or may_change(key))
