"""Preference recipes. Each is its loss with a few settings."""

from typing import Any

from jaxrl_lm.config import REQUIRED, SameAs
from jaxrl_lm.recipes._parts import offline, online

_PAIR: dict[str, Any] = {"group_size": 2, "metrics.pairs.fn": "jaxrl_lm.metrics:pairs"}
_LIST: dict[str, Any] = {"metrics.pairs.fn": "jaxrl_lm.metrics:pairs"}
_LABELS: dict[str, Any] = {"metrics.labels.fn": "jaxrl_lm.metrics:labels"}
_SAMPLED = _PAIR | {"stages.preference.fn": "jaxrl_lm.rewards:hard_preference"}
# A round lasts `copy_every` steps, in which the previous iterate draws the episodes.
_ROUNDS = _SAMPLED | {"source": "previous", "roles.previous.copy_every": 100}
_WIN_RATES = _ROUNDS | {"group_size": 5, "stages.win_rate.fn": "jaxrl_lm.rewards:win_rate"}
_REJECTION = {"source": "ref", "group_size": 8, "selection.pick.fn": "jaxrl_lm.selection:rejection_sampling"}
_REJECTION |= {"selection.pick.samples": 64}

ONLINE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("iterated_dpo", "inpo"), _ROUNDS),
    "dno": _WIN_RATES,
    **dict.fromkeys(("sppo", "rspo"), _WIN_RATES | {"stages.preference.fn": "jaxrl_lm.rewards:bradley_terry"}),
    "win_rate_self_play": _SAMPLED | {"group_size": 4},
    "accelerated_po": _ROUNDS | {"roles.previous.momentum": 0.3},
    "xpo": _SAMPLED | {"group_size": 1, "auxiliary": "reference"},
    "nash_md": _SAMPLED | {"group_size": 1, "auxiliary": "mixture"},
    "cream": _ROUNDS
    | {
        "group_size": 4,
        "roles.ref.path": REQUIRED,
        "roles.earlier.follows": "previous",
        "stages.reward.fn": "jaxrl_lm.rewards:self_reward",
        "stages.consistency.fn": "jaxrl_lm.rewards:rank_consistency",
    },
    "rso_sampled": _SAMPLED | _REJECTION,
    "p3o": {"group_size": 2, "passes": 2},
}
OFFLINE = {
    **dict.fromkeys(("cdpo", "soft_dpo", "robust_dpo", "udpo", "ipo", "rso", "exo_pair", "discopop"), _PAIR),
    **dict.fromkeys(("bco_pair", "nca_pair", "sppo_hard", "apo_zero", "apo_down"), _PAIR),
    **dict.fromkeys(("slic", "simpo", "alphapo", "orpo", "cpo", "cpo_ipo", "chosen_sft"), _PAIR),
    **dict.fromkeys(("tdpo", "ld_dpo", "alpha_dpo", "js_dpo", "wpo", "sem_dpo", "aot", "aot_unpaired"), _PAIR),
    **dict.fromkeys(("lipo", "multi_preference"), _LIST),
    "curry_dpo": _LIST | {"roles.ref.copy_every": SameAs.of("loss.steps_per_stage", 100)},
    "kto": _LABELS | {"auxiliary": "mismatched"},
    "apo_zero_unpaired": _LABELS,
}
RECIPES = {
    "sft": offline("sft", {"group_size": 1, "optimizer.learning_rate": 2e-5}),
    "dpo": offline("dpo", _PAIR),
    "online_dpo": online("online_dpo", _SAMPLED),
    **{name: offline(name, changes) for name, changes in OFFLINE.items()},
    **{name: online(name, changes) for name, changes in ONLINE.items()},
}
