"""The names of the arrays that roles give."""

from collections.abc import Collection, Iterable

from jaxrl_lm.runtime import READOUTS, WIDE_OUTPUTS

POLICY = "policy"
OLD = "old"  # A stream's role as it was before the step's first update. It needs no copy of the weights.
REF = "ref"
CRITIC = "critic"
ROLES = (POLICY, OLD, REF, CRITIC, "target", "teacher")  # Known without a word in the config.
BOOTSTRAP = "bootstrap_value"  # Not read from a model: it is `value_ahead` at an episode's last action.
RAW_REWARD = "raw_reward"  # `reward` as the source gave it, before any stage.
VALUE_START = "value_start"  # The stage whose result new heads start from.
HIDDEN = "hidden"  # The one readout that is a vector for each action.
HEAD_OF = READOUTS | WIDE_OUTPUTS | {BOOTSTRAP: "value"}


def array_name(role: str, readout: str) -> str:
    return readout if role == POLICY else f"{role}_{readout}"


def array_names(roles: Iterable[str], readouts: Collection[str]) -> set[str]:
    return {array_name(role, readout) for role in roles for readout in readouts}


def stream_aliases(role: str, reference: str) -> dict[str, str]:
    """The arrays that parameters stand for in a stream that trains `role`, where `ref` is the role `reference`."""
    aliases = {}
    for readout in HEAD_OF:
        aliases[readout] = array_name(role, readout)
        aliases[f"{POLICY}_{readout}"] = array_name(POLICY, readout)
        aliases[array_name(REF, readout)] = array_name(reference, readout)
    return aliases


def origin(name: str) -> str:
    """The array from which `name` is taken: itself, unless it is a bootstrap value or the raw reward."""
    if name == RAW_REWARD:
        return "reward"
    return name.removesuffix(BOOTSTRAP) + "value_ahead" if name.endswith(BOOTSTRAP) else name


def by_role(names: Collection[str], roles: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """What to read from each role that gives one of these arrays."""
    found = {role: tuple(x for x in (*READOUTS, *WIDE_OUTPUTS) if array_name(role, x) in names) for role in roles}
    return {role: readouts for role, readouts in found.items() if readouts}
