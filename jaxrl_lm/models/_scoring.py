"""What makes a decoder a model that scores, and how a Hugging Face folder says so."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._families import FAMILIES
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._overlay import ADAPTER_WEIGHTS, WRAPPER
from jaxrl_lm.models._tensors import Tensors, to_host

REWARD, PROCESS, PREFERENCE = "reward", "process_reward", "preference"
SECTION = "jaxrl_lm"  # In config.json. transformers carries it along and reads nothing from it.
_VERSION = 1
_CLASSES = {REWARD: "ForSequenceClassification", PROCESS: "ForTokenClassification"}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A sequence classifier, a token classifier, or a language model that is trained to compare two responses."""

    REWARD, PROCESS, PREFERENCE = REWARD, PROCESS, PREFERENCE

    task: str
    labels: tuple[str, ...] = ()
    exclusive: bool = False  # Whether the labels' probabilities sum to 1.
    pad_id: int | None = None  # A sequence classifier is read at the last token that is not this one.
    pad_token: str | None = None
    step_separator: str | None = None
    rubric: str | None = None

    @property
    def is_classifier(self) -> bool:
        return self.task in _CLASSES


def read_labels(hf: Mapping[str, Any]) -> tuple[tuple[str, ...], bool]:
    """A classifier's labels, and whether their probabilities sum to 1."""
    names = hf.get("id2label") or {str(i): f"LABEL_{i}" for i in range(hf.get("num_labels", 2))}
    labels = tuple(names[str(i)] for i in range(len(names)))
    return labels, len(labels) > 1 and hf.get("problem_type") != "multi_label_classification"


def read_scoring(hf: Mapping[str, Any]) -> Scoring | None:
    """None for an ordinary language model."""
    own = hf.get(SECTION) or {}
    if own and own["format_version"] != _VERSION:
        raise ValueError(f"{SECTION}.format_version is not {_VERSION}, the last that this release reads")
    for task, suffix in _CLASSES.items():
        if any(name.endswith(suffix) for name in hf.get("architectures") or ()):
            pad, separator = hf.get("pad_token_id"), own.get("step_separator")
            return Scoring(task, *read_labels(hf), pad_id=pad, step_separator=separator)
    return Scoring(PREFERENCE, rubric=own.get("rubric")) if own.get("task") == PREFERENCE else None


def write_scoring(folder: Path, family: str, scoring: Scoring) -> dict[str, Any]:
    """Turns the language model that `folder` describes into the scoring model. Returns the changes to its config."""
    own = {"format_version": _VERSION, "task": scoring.task, "rubric": scoring.rubric}
    own["step_separator"] = scoring.step_separator
    changes: dict[str, Any] = {SECTION: {key: x for key, x in own.items() if x is not None}}
    if scoring.is_classifier:
        changes |= {
            "architectures": [FAMILIES[family].stem + _CLASSES[scoring.task]],
            "id2label": dict(enumerate(scoring.labels)),
            "label2id": {name: i for i, name in enumerate(scoring.labels)},
            "num_labels": len(scoring.labels),
            "pad_token_id": scoring.pad_id,
            "token_classification_bias": True,
        }
    _update(folder / "config.json", changes)
    if scoring.pad_token is not None:
        _update(folder / "tokenizer_config.json", {"pad_token": scoring.pad_token})
    return changes


def _update(path: Path, changes: Mapping[str, Any]) -> None:
    path.write_text(json.dumps((read_json(path) if path.is_file() else {}) | dict(changes), indent=2) + "\n")


def head_name(family: str, scoring: Scoring) -> str:
    return "classifier" if (family, scoring.task) == ("gpt2", PROCESS) else "score"


def read_classifier_head(folder: Path, family: str, scoring: Scoring, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The `[labels, width]` weights of a classifier, and its bias, which is 0 if it has none."""
    tensors, name, count = Tensors(folder, ""), head_name(family, scoring), len(scoring.labels)
    if (file := folder / ADAPTER_WEIGHTS).is_file():
        adapter = Tensors(folder, re.escape(WRAPPER), [file])
        tensors = adapter if f"{name}.weight" in adapter.names() else tensors
    tensors.check(f"{name}.weight", (count, width))
    bias = np.zeros(count, np.float32)
    if f"{name}.bias" in tensors.names():
        if scoring.task == REWARD:
            raise UserError(f"{folder}: the weights hold {name}.bias, which a sequence classifier has no place for.")
        tensors.check(f"{name}.bias", (count,))
        bias = tensors.read(f"{name}.bias")
    return tensors.read(f"{name}.weight"), bias


def has_one_score(scoring: Scoring | None) -> bool:
    """Whether a classifier amounts to a value head: a reward, or the log-odds of the second of two labels."""
    return scoring is not None and (scoring.task, len(scoring.labels)) in ((REWARD, 1), (PROCESS, 2))


def as_value_head(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    signs = np.array([-1, 1], np.float32)[-len(weight) :]
    return {"weight": signs @ weight, "bias": np.asarray(signs @ bias)}


def as_tensors(family: str, scoring: Scoring, head: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The inverse of `as_value_head`, by the names in a checkpoint. The first of two labels has the logit 0."""
    rows = {name: to_host(x) for name, x in head.items()}
    zeros = len(scoring.labels) - 1
    return {f"{head_name(family, scoring)}.{name}": np.stack([0 * x] * zeros + [x]) for name, x in rows.items()}
