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
from jaxrl_lm.models._scoring import Scoring, has_one_score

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
class HeadInfo:
    PROMPTS, PREFIXES, STEPS, FINISHED, STATES = PROMPTS, PREFIXES, STEPS, FINISHED, STATES
    REWARDS, SHAPED, LOG_ODDS = REWARDS, SHAPED, LOG_ODDS

    losses: tuple[str, ...]
    states: tuple[str, ...]  # A Q head counts as trained at the state to which its action leads.
    units: str = REWARDS


HeadInfos = Mapping[str, HeadInfo]  # By head. One of which nothing is known is absent.


def head_info_to_json(meanings: HeadInfos) -> dict[str, Any]:
    return {
        head: {"losses": list(x.losses), "states": list(x.states), "units": x.units} for head, x in meanings.items()
    }


def head_info_from_json(heads: Mapping[str, Any]) -> HeadInfos:
    return {head: HeadInfo(tuple(x["losses"]), tuple(x["states"]), x["units"]) for head, x in heads.items()}


def write_head_info(folder: Path, meanings: HeadInfos) -> None:
    if meanings:
        content = {"format_version": _VERSION, "heads": head_info_to_json(meanings)}
        (folder / HEAD_MEANINGS).write_text(json.dumps(content, indent=2) + "\n")


def read_head_info(folder: Path) -> HeadInfos:
    """What a model folder says of its heads. A classifier that says nothing is what its architecture makes it."""
    if not (path := folder / HEAD_MEANINGS).is_file():
        scoring = read_decoder_config(folder).scoring
        if scoring is None or not has_one_score(scoring):
            return {}
        if scoring.task == Scoring.REWARD:
            return {"value": HeadInfo(("a reward model's loss",), (FINISHED,))}
        return {"value": HeadInfo(("a process model's loss",), (STEPS, FINISHED), LOG_ODDS)}
    content = read_json(path)
    if content.get("format_version") != _VERSION:
        raise UserError(f"{path} is not of format version {_VERSION}, the last that this release reads.")
    try:
        return head_info_from_json(content["heads"])
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} must give each head's losses, states and units ({summarize(error)}).") from error
