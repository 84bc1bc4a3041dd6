"""What a run's folder gives an evaluation by default."""

import dataclasses
import datetime
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxrl_lm.api._loading import as_model
from jaxrl_lm.api._runs import restored_with_base
from jaxrl_lm.config import (
    DATA,
    MODEL,
    code_fingerprint,
    column_names,
    find_key,
    flatten,
    load_function,
    make_config,
    source_digests,
    template_variables,
)
from jaxrl_lm.data import Table, digest
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import dataset_key, fingerprint_weights, locate_model
from jaxrl_lm.runtime import Model
from jaxrl_lm.training import POLICY, RunFolder, complete_steps, edits

TRAINING_ONLY = {"env.problems", "env.branch"}


class PastRun:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self._record = self._folder.record()
        self._stored = {key: self._as_read(key, x) for key, x in flatten(self._record["config"]).items()}
        self.config = make_config(self._stored)
        if self.config.model.task:
            raise UserError(f"The run in {path} trained a judge. Give {self._folder.model} as reward.model instead.")

    def _as_read(self, key: str, value: Any) -> Any:
        """A config value, with the commit that the run read if it names a model or data set on the hub."""
        commits, known = self._record.get("revisions", {}), find_key(key)
        if known is None or not isinstance(value, str):
            return value
        if known.kind is MODEL and value in commits:
            return f"{value.partition('@')[0]}@{commits[value]}"
        if known.kind is DATA and value.startswith("hf:"):
            spec, _, revision = value.partition("#")
            commit = commits.get(dataset_key(re.split("[:@]", spec)[1], revision))
            return f"{spec}#{commit}" if commit else value
        return value

    @property
    def decoding(self) -> dict[str, Any]:
        """As in the run's own evaluations."""
        config = self.config
        temperature = config.temperature if config.eval.temperature is None else config.eval.temperature
        return {"temperature": temperature} | {x: config[x] for x in ("max_new_tokens", "max_length", "stop_ids")}

    def judging(self, in_environment: bool) -> dict[str, Any]:
        """The keys of its reward and its environment."""
        sections = ("reward.", "env.", "history") if in_environment else ("reward.",)
        return {key: x for key, x in self._stored.items() if key.startswith(sections) and key not in TRAINING_ONLY}

    @property
    def columns(self) -> dict[str, str]:
        return column_names(self.config)

    def model(self, step: int | None) -> Model:
        """The policy of a checkpoint, by default the last, or the final model if the checkpoints are gone."""
        folder = self._folder
        is_final = step is None and folder.model.is_dir() and not complete_steps(folder.checkpoints)
        dtype = "float32" if jax.default_backend() == "cpu" else self.config.compute_dtype
        model = (
            as_model(folder.model, compute_dtype=dtype) if is_final else restored_with_base(folder, step, POLICY, dtype)
        )
        model.tokenizer.date = datetime.date.fromisoformat(self._record["date"])
        tokenizer = model.tokenizer.with_template_defaults(template_variables(self.config.data))
        return dataclasses.replace(model, tokenizer=tokenizer)

    def reference(self) -> str:
        """The weights with which its reference began."""
        key = "roles.ref.path" if self._stored.get("roles.ref.path") else "model.path"
        path, known = self._stored[key], self._record["weights"].get(key)
        if known and fingerprint_weights(locate_model(path)) != known:
            raise UserError(f"The weights at {path} are not those that the run began with. Give a reference.")
        return str(path)

    def check_unchanged(self, config: ConfigDict, given: Mapping[str, Any]) -> None:
        """Refuses a function or reward model that `config` takes from the run, but that is no longer the run's."""
        fix = "Give the reward or the environment yourself, even under the same name."
        for key, name in flatten(config).items():
            if key in given or not key.startswith(("reward.", "env.")) or not name or name != self._stored.get(key):
                continue
            try:
                fn = load_function(name, key) if key in self._record["code"] else None
            except UserError as error:
                raise UserError(f"The run's {key} cannot be loaded. {error} {fix}") from error
            is_edited = fn is not None and edits(self._record, key, code_fingerprint(fn), source_digests(fn))
            weights = self._record["weights"].get(key)
            if is_edited or (weights and fingerprint_weights(locate_model(name)) not in (None, weights)):
                raise UserError(f"The run's {key}, {name}, is not as it was in the run. {fix}")

    def held_out_path(self) -> str | None:
        """The data that holds the held-out rows. None stands for an environment's own problems."""
        path = self.config.eval.path or self.config.data.path
        if path is None:
            return None
        if not self._record.get("held_out", {}).get("rows") or path == "rows given in Python":
            raise UserError(f"The run in {self._folder.path} names no held-out rows in a file. Give the data.")
        return str(path)

    def held_out(self, table: Table) -> Table:
        """Those rows of the data at `held_out_path` that the run held out."""
        numbers = set(self._record["held_out"]["rows"])
        rows = [row for row in table.rows if row.number in numbers]
        if digest([[row.prompt, row.own_columns] for row in rows]) != self._record["held_out"]["digest"]:
            raise UserError(f"The held-out rows of {table.name} are not as the run saw them. Give the data.")
        return dataclasses.replace(table, rows=rows)
