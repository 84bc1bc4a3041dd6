"""Each command calls the Python function of the same name. Results go to standard output, and all else to error."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jaxrl_lm
from jaxrl_lm.errors import UserError, is_silent, say
from jaxrl_lm.files import as_path, to_json, unused_path


def train(
    recipe: str, workdir: str | None = None, settings: Mapping[str, str] | None = None, check_first: bool = False
) -> None:
    """Train a model, or resume the run in the work directory."""
    _keep_freed_memory()
    if check_first:
        _check_devices(False, say)
    run = jaxrl_lm.train(recipe, workdir or Path("runs", Path(recipe).stem), _overrides(settings))
    for role in run.roles:
        say(f"Role {role}: {run.workdir / 'roles' / role}")
    say(f"Model:  {run.workdir / 'model'}\nReport: {run.workdir / 'report.html'}")


def sweep(
    recipes: list[str], workdir: str, over: Iterable[list[str]] = (), settings: Mapping[str, str] | None = None
) -> None:
    """Train or resume a run for every combination of recipes and values, and compare them."""
    _keep_freed_memory()
    from jaxrl_lm.config import parse_value

    grid: dict[str, list[Any]] = {}
    for key, *texts in over:
        grid.setdefault(key, []).extend(parse_value(key, text) for text in texts)
    print(jaxrl_lm.sweep(recipes, workdir, grid, _overrides(settings)))


def plan(recipe: str, as_json: bool = False, settings: Mapping[str, str] | None = None, **options: Any) -> None:
    """Compile a run for a TPU or for GPUs, without them, and print whether it fits."""
    import jax

    from jaxrl_lm.planning import as_text

    jax.config.update("jax_platforms", "cpu")  # On one worker of a pod, starting the TPU would wait for all the others.
    result = jaxrl_lm.plan(recipe, overrides=_overrides(settings), **options)
    print(to_json(result) if as_json else as_text(result))


def check(as_json: bool = False) -> None:
    """Compare the kernels, the sampler and a gradient with plain float32 on these devices, and print their speed."""
    _keep_freed_memory()
    _check_devices(as_json, _print_line)


def _check_devices(as_json: bool, show: Callable[[str], None]) -> None:
    from jaxrl_lm.checking import as_text, failures

    result = jaxrl_lm.check_devices()
    show(to_json(result) if as_json else as_text(result))
    if not result["ok"]:
        raise UserError(failures(result))


def score(
    data: str, model: str, compute_dtype: str | None = None, settings: Mapping[str, str] | None = None, **options: Any
) -> None:
    """Print each response's per-token log-probabilities and credit."""
    _print(jaxrl_lm.score(data, _model(model, compute_dtype), columns=_section(settings, "columns"), **options))


def generate(
    model: str,
    file: str | None = None,
    prompt: list[str] | None = None,
    compute_dtype: str | None = None,
    settings: Mapping[str, str] | None = None,
    reward_model: str | None = None,
    reward_label: str | None = None,
    **options: Any,
) -> None:
    """Print responses to prompts, sampled or found by a search."""
    if (file is None) == (prompt is None):
        raise UserError("Give either a FILE of prompts or --prompt TEXT.")
    if reward_label and not reward_model:
        raise UserError("--reward-label needs --reward-model.")
    options |= _search_and_guide(options, settings) | {"columns": _section(settings, "columns")}
    if reward_model:
        options["reward"] = [*options.get("reward", ()), jaxrl_lm.Classifier(reward_model, reward_label)]
    _print(jaxrl_lm.generate(prompt or as_path(str(file), may_glob=True), _model(model, compute_dtype), **options))


def evaluate(
    model: str | None = None,
    compute_dtype: str | None = None,
    settings: Mapping[str, str] | None = None,
    out: str | None = None,
    **options: Any,
) -> None:
    """Print a model's reward, KL, length, pass@k, pass^k and maj@k with confidence intervals, and save every sample."""
    import jax

    from jaxrl_lm.config import parse_value

    if model is None and compute_dtype and (compute_dtype, jax.default_backend()) != ("float32", "cpu"):
        raise UserError("--compute-dtype goes with --model. For a run, add --model DIR/model.")
    for name in ("reward", "env"):
        section = {key: parse_value(f"{name}.{key}", text) for key, text in _section(settings, name).items()}
        options[name] = section | ({"fn": options[name]} if name in options else {}) or None
    options |= _search_and_guide(options, settings) | {"columns": _section(settings, "columns") or None}
    path = out or unused_path(as_path(os.path.join(options.get("run", ""), "eval_samples.jsonl")))
    result = jaxrl_lm.evaluate(model=model and _model(model, compute_dtype), out=path, **options)
    _print({"metric": name, **x} for name, x in result.metrics.items())
    say(f"Samples: {path}")


def inspect(data: str, settings: Mapping[str, str] | None = None) -> None:
    """Print the rows of a data file as they are read."""
    from jaxrl_lm.api import inspected_rows

    _print(inspected_rows(data, _section(settings, "columns")))


def export(source: str, out: str, **options: Any) -> None:
    """Write a run's checkpoint as a Hugging Face folder, or as a PEFT adapter."""
    _print_line(jaxrl_lm.export(source, out, **options))


def report(workdirs: list[str], **options: Any) -> None:
    """Write a run's report page, or compare several runs over their seeds."""
    print(jaxrl_lm.report(workdirs if len(workdirs) > 1 else workdirs[0], **options))


def methods(name: str | None = None, form: str = "text") -> None:
    """List the methods, or show one's paper, formula, data, recipe and how it was verified."""
    from jaxrl_lm.recipes import methods_as_markdown, methods_as_text

    found = jaxrl_lm.methods(name)
    if form == "json":
        _print(found)
    elif form == "bibtex":
        if name and not found[0]["bibtex"]:
            raise UserError(f"There is no checked entry for {name}. Its paper: {found[0]['paper'] or 'none'}.")
        entries = (entry for x in found if x["bibtex"] for entry in x["bibtex"].strip().split("\n\n"))
        print(*dict.fromkeys(entries), sep="\n\n")
    else:
        print(methods_as_markdown(found) if form == "markdown" else methods_as_text(found), end="")


def _section(settings: Mapping[str, str] | None, name: str) -> dict[str, str]:
    return {key.partition(".")[2]: text for key, text in (settings or {}).items() if key.startswith(f"{name}.")}


def _overrides(settings: Mapping[str, str] | None) -> dict[str, Any]:
    from jaxrl_lm.config import parse_value  # Imports JAX, which --help should not wait for.

    return {key: parse_value(key, text) for key, text in _section(settings, "config").items()}


def _search_and_guide(options: Mapping[str, Any], settings: Mapping[str, str] | None) -> dict[str, Any]:
    from jaxrl_lm.cli._decoding import build

    return {kind: build(kind, options.get(kind), _section(settings, kind)) for kind in ("search", "guide")}


def _model(name: str, compute_dtype: str | None) -> Any:
    """In the default dtype, a name is loaded only after the data has been checked."""
    from jaxrl_lm.api import as_model, on_all_hosts

    return name if compute_dtype is None else on_all_hosts(as_model)(name, compute_dtype=compute_dtype)


def _print(records: Iterable[Any]) -> None:
    for record in records:
        _print_line(to_json(record))


def _print_line(line: object) -> None:
    if not is_silent():
        print(line, flush=True)


def _keep_freed_memory() -> None:
    """Has glibc reuse the large buffers of a step. By default it maps them afresh, and page faults slow a CPU run."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
