"""Checks a packed job as a worker would meet it: in a new process, among the packed files, on as many devices.

No weights are read and nothing is compiled.
"""

import datetime
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_lm.config import MODEL, MODEL_OPTIONS, find_key, flatten, load_function, sections
from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.launch._room import Downloads
from jaxrl_lm.launch._travel import Luggage, load_config, references
from jaxrl_lm.models import Scoring, download_size
from jaxrl_lm.training import build_streams, make_plan, mesh_as_given, use_of_model

_MISTAKE = 3  # The exit status that says that the answer is a message for the user.
_ANSWER = "\n@jaxrl-lm "  # Begins a line of JSON. The user's code may print before it, and at exit.


def rehearse(
    luggage: Luggage, job: Path, path: Sequence[str], variables: Mapping[str, str], **request: Any
) -> Downloads:
    """Returns what the workers will download.

    `path` is Python's, relative to `job`. The other keywords are those of `_check`.
    """
    request |= {"recipe": luggage.recipe, "settings": dict(luggage.settings), "keys": list(flatten(luggage.config))}
    environment = {**os.environ, **variables, "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(str(job / x) for x in path)
    options: dict[str, Any] = {"cwd": job / "files", "env": environment, "stdout": subprocess.PIPE, "text": True}
    result = subprocess.run([sys.executable, "-P", "-m", __name__], input=json.dumps(request), **options)
    if result.returncode == _MISTAKE:
        raise UserError(_answer(result.stdout))
    if result.returncode:
        raise UserError(f"The check of the job ended with status {result.returncode}. Nothing was rented.")
    return dict(_answer(result.stdout))


def _answer(output: str) -> Any:
    return json.loads(output.rpartition(_ANSWER)[2].splitlines()[0])


def _check(
    recipe: str, settings: Mapping[str, str], keys: Sequence[str], devices: int, mounted: str | None, read: bool
) -> Downloads:
    jax.config.update("jax_num_cpu_devices", devices)
    config = load_config(recipe, settings)
    if lost := sorted(set(keys) - flatten(config).keys()):
        raise UserError(f"On the workers, {', '.join(lost)} would not be set. Give the recipe relative paths.")
    for key, kind, path in references(config, mounted):
        if kind != "module" and not Path(path).expanduser().resolve().is_relative_to(Path.cwd()):
            raise UserError(
                f"{key}: the workers will not have {path}. In the recipe, name it relative to the current folder or to "
                "`__file__`."
            )
        if kind in ("code", "module") and key != "env.tools":
            load_function(flatten(config)[key], key)
    try:
        mesh_as_given(config, jax.devices())
    except UserError as error:
        raise UserError(str(error).replace("cpu device(s) here", "device(s) of this TPU")) from error
    remote = _remote_models(config, mounted)
    if not read:
        build_streams(config)
        return dict.fromkeys(remote)
    _spare_reward_models(config)
    print(make_plan(config, datetime.date.today()).data.summary, file=sys.stderr)
    return {name: _size(name) for name in remote}


def _remote_models(config: ConfigDict, mounted: str | None) -> set[str]:
    names = {os.fspath(x) for name, x in flatten(config).items() if x and (key := find_key(name)) and key.kind is MODEL}
    return {x for x in names if not os.path.isdir(x) and not (mounted and Path(x).is_relative_to(mounted))}


def _size(name: str) -> int | None:
    try:
        return download_size(name)
    except UserError:  # As when the hub is offline, and the model's description came from the cache.
        return None


def _unscored(completions: list[Any]) -> list[None]:
    return [None] * len(completions)


def _spare_reward_models(config: ConfigDict) -> None:
    """A reward model would load its weights. Its config is read, and a function of the same use takes its place."""
    for term, settings in sections(config.reward).items():
        if "model" in settings:
            section, use = config.reward.terms[term] if term else config.reward, use_of_model(term, settings)
            for key in settings.keys() - {"weight"}:
                section[key] = MODEL_OPTIONS[key].default if key in MODEL_OPTIONS else None
            section["pairwise" if use == Scoring.PREFERENCE else "fn"] = _unscored


if __name__ == "__main__":
    try:
        print(_ANSWER + json.dumps(_check(**json.load(sys.stdin))))
    except (UserError, OSError) as mistake:
        message = str(mistake) if isinstance(mistake, UserError) else summarize(mistake)
        if "FileNotFoundError" in message:
            message += "\nA file that your code opens travels only if you give it as --include."
        print(_ANSWER + json.dumps(message.replace(f"{Path.cwd()}/", "")))
        sys.exit(_MISTAKE)
