"""The config keys under `reward`, and those that make the model a reward model."""

from collections.abc import Mapping
from typing import Any

from jaxrl_lm.config._kinds import FLAG, FUNCTION, MODEL, SECONDS, TEXT, Key, Kind, is_number, one_of
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Scoring


def _are_follow_ups(x: Any) -> bool:
    def is_list(x: Any, size: int | None = None) -> bool:
        return isinstance(x, list | tuple) and (len(x) == size if size else len(x) > 0)

    def are_texts(x: Any) -> bool:
        return is_list(x) and all(isinstance(text, str) and text for text in x)

    return x is True or (is_list(x) and all(is_list(pair, 2) and all(map(are_texts, pair)) for pair in x))


_TERMS = "reward.terms."
SEPARATOR = Kind("some text", lambda x: isinstance(x, str) and x != "", is_text=True)
MODEL_OPTIONS = {
    "label": Key(None, TEXT),
    "output": Key(None, one_of("probability", "log_probability", "logit", "lowest_probability")),
    "include_prompt": Key(True, FLAG),
    "step_separator": Key(None, SEPARATOR),
    "follow_ups": Key(None, Kind("true, or a list of pairs [positive texts, negative texts]", _are_follow_ups)),
    "rubric": Key(None, TEXT),
}
_TERM_KEYS = {"fn": Key(None, FUNCTION), "model": Key(None, MODEL), "spans": Key(None, FUNCTION), **MODEL_OPTIONS}
KEYS = {
    **{f"reward.{name}": key for name, key in _TERM_KEYS.items()},
    "reward.pairwise": Key(None, FUNCTION),
    "reward.answer": Key(None, FUNCTION),
    "reward.timeout": Key(600, SECONDS, may_change=True),
    "model.task": Key(None, one_of(Scoring.REWARD, Scoring.PREFERENCE, Scoring.PROCESS)),
    "model.rubric": Key(None, TEXT),
}
_TERM_KEYS["weight"] = Key(None, Kind("a number", is_number))
_SOURCES = ("fn", "model", "spans", "pairwise")  # A section has one of them.


def term_key(name: str) -> Key | None:
    """The key `reward.terms.NAME.KEY`."""
    term, _, rest = name.removeprefix(_TERMS).partition(".")
    return _TERM_KEYS.get(rest) if name.startswith(_TERMS) and term.isidentifier() else None


def neighbours(name: str) -> list[str]:
    """The keys of the term that `name` seems to be about."""
    term = name.removeprefix(_TERMS).partition(".")[0]
    return [f"{_TERMS}{term}.{key}" for key in _TERM_KEYS] if name.startswith(_TERMS) else []


def displaces(name: str, other: str) -> bool:
    """Whether setting `name` clears the recipe's `other`: another source of rewards, or an option of a model."""
    (section, _, key), (other_section, _, other_key) = name.rpartition("."), other.rpartition(".")
    if key not in _SOURCES or not (name.startswith("reward.") and other.startswith("reward.")):
        return False
    if section == other_section:
        return other_key in _SOURCES or (other_key in MODEL_OPTIONS and key != "model")
    return section == "reward" or (other_section == "reward" and other_key in (*_SOURCES, *MODEL_OPTIONS))


def sections(reward: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What each source of rewards sets to other than its default, by the name of its term or by the empty one."""
    given = {"": reward, **dict(sorted(reward.get("terms", {}).items()))}
    defaults = {name: key.default for name, key in _TERM_KEYS.items()} | {"pairwise": None}
    found = {
        name: {key: x[key] for key in defaults if key in x and x[key] != defaults[key]} for name, x in given.items()
    }
    if found[""].get("output") == "probability" and "model" not in found[""]:
        del found[""]["output"]  # As a run records it.
    return {name: x for name, x in found.items() if x}


def section_name(term: str) -> str:
    return _TERMS + term if term else "reward"


def sources(reward: Mapping[str, Any]) -> list[str]:
    """The keys that give rewards."""
    return [f"{section_name(term)}.{key}" for term, x in sections(reward).items() for key in _SOURCES if key in x]


def check(reward: Mapping[str, Any]) -> None:
    found = sections(reward)
    for term, settings in found.items():
        section, given = section_name(term), [key for key in _SOURCES if key in settings]
        if len(given) > 1:
            raise UserError(
                f"{section}.{given[0]} and {section}.{given[1]} are both set. Set one of them to None, or add them up "
                "as reward.terms.NAME."
            )
        for key in sorted(settings.keys() & MODEL_OPTIONS.keys()) if given != ["model"] else ():
            raise UserError(f"{section}.{key} is set, but would have no effect: no {section}.model is set. Remove it.")
        if not given:
            raise UserError(f"{section} has only a weight. Set {section}.fn, .model or .spans, or the weight to None.")
    if "" in found and len(found) > 1:
        raise UserError(
            f"{sources(reward)[0]} and reward.terms are both set. Make it one of the terms, or set it to None."
        )
