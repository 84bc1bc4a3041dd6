"""What a head's numbers mean: which losses trained it, at which states and in which units."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.models._config import read_decoder_config
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._overlay import HEAD_MEANINGS
from jaxrl_lm.models._scoring import REWARD, has_one_score

PROMPTS, PREFIXES, STEPS, FINISHED = "prompts", "prefixes", "steps", "finished"
STATES = {
    PROMPTS: "bare prompts",
    PREFIXES: "unfinished responses",
    STEPS: "the ends of steps or turns",
    FINISHED: "finished responses",
}
REWARDS, SHAPED, LOG_ODDS = "rewards", "shaped rewards", "log-odds"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Meaning:
    losses: tuple[str, ...]
    states: tuple[str, ...]  # A Q head counts as trained at the state to which its action leads.
    units: str = REWARDS


Meanings = Mapping[str, Meaning]  # By head. One of which nothing is known is absent.


def as_json(meanings: Meanings) -> dict[str, Any]:
    return {
        head: {"losses": list(x.losses), "states": list(x.states), "units": x.units} for head, x in meanings.items()
    }


def meanings_from_json(heads: Mapping[str, Any]) -> Meanings:
    return {head: Meaning(tuple(x["losses"]), tuple(x["states"]), x["units"]) for head, x in heads.items()}


def write_meanings(folder: Path, meanings: Meanings) -> None:
    if meanings:
        content = {"format_version": _VERSION, "heads": as_json(meanings)}
        (folder / HEAD_MEANINGS).write_text(json.dumps(content, indent=2) + "\n")


def read_meanings(folder: Path) -> Meanings:
    """What a model folder says of its heads. A classifier that says nothing is what its architecture makes it."""
    if not (path := folder / HEAD_MEANINGS).is_file():
        scoring = read_decoder_config(folder).scoring
        if scoring is None or not has_one_score(scoring):
            return {}
        if scoring.task == REWARD:
            return {"value": Meaning(("a reward model's loss",), (FINISHED,))}
        return {"value": Meaning(("a process model's loss",), (STEPS, FINISHED), LOG_ODDS)}
    content = read_json(path)
    if content.get("format_version") != _VERSION:
        raise UserError(f"{path} is not of format version {_VERSION}, the last that this release reads.")
    try:
        return meanings_from_json(content["heads"])
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} must give each head's losses, states and units ({summarize(error)}).") from error
