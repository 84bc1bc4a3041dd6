"""Recipes of policy-gradient methods. Each is a choice among the same parts.

The chain of rewards has fixed places: `reward_1` for the outcome, `reward_2` for dense rewards, `reward_3` for the KL.
"""

from jaxrl_lm.config import REQUIRED
from jaxrl_lm.recipes._parts import CRITIC, Settings, offline, online


def policy_gradient(loss: str, advantage: str, changes: Settings | None = None) -> Settings:
    """A built-in surrogate on a built-in advantage of the policy's samples."""
    parts = {
        "stages.advantage.fn": f"jaxrl_lm.advantages:{advantage}",
        "metrics.policy_gradient.fn": "jaxrl_lm.metrics:policy_gradient",
    }
    return online(loss, parts | (changes or {}))


def _reward(place: int, name: str, **settings: float) -> Settings:
    return {f"stages.reward_{place}.{key}": x for key, x in {"fn": f"jaxrl_lm.rewards:{name}", **settings}.items()}


def kl_penalty(beta: float) -> Settings:
    return _reward(3, "kl_penalty", beta=beta)


def kl_loss(beta: float) -> Settings:
    return {"loss.plus.kl.fn": "jaxrl_lm.losses:kl_loss", "loss.plus.kl.beta": beta}


GROUPS: Settings = {"group_size": 8, "metrics.groups.fn": "jaxrl_lm.metrics:groups"}
WHITEN: Settings = {"stages.advantage_1.fn": "jaxrl_lm.advantages:whiten"}
# In the first update on a batch every ratio is 1, so surrogates that differ only in their clip need a second.
TWICE: Settings = {"passes": 2}
ACTOR_CRITIC: Settings = {
    **CRITIC,
    **TWICE,
    **WHITEN,
    "stages.returns.fn": "jaxrl_lm.advantages:lambda_return",
    "stages.baseline.fn": "jaxrl_lm.advantages:critic_baseline",
    "loss.plus.value.fn": "jaxrl_lm.losses:value_loss",
    "loss.plus.value.clip": 0.2,
    "metrics.critic.fn": "jaxrl_lm.metrics:critic",
}
_ANSWERS = {"reward.answer": "jaxrl_lm.answers:final_number"}
_NORMALIZE = _reward(1, "running_normalize")
# DAPO's dynamic sampling: groups whose rewards are all equal are dropped, and others are sampled in their place.
_VARIED_GROUPS = GROUPS | TWICE | {"selection.keep.fn": "jaxrl_lm.selection:varied"}
_OVERLONG = _reward(1, "overlong")
_DAPO = _VARIED_GROUPS | _OVERLONG | {"group_size": 16}

RECIPES = {
    "reinforce": policy_gradient("reinforce", "reinforce"),
    "reinforce_plus_plus": policy_gradient("reinforce_plus_plus", "reinforce", WHITEN | kl_penalty(0.01)),
    "rloo": policy_gradient("rloo", "rloo", GROUPS | kl_penalty(0.05) | {"group_size": 4}),
    "remax": policy_gradient(
        "remax",
        "remax",
        kl_penalty(0.05) | {"auxiliary": "greedy", "stages.mask.fn": "jaxrl_lm.advantages:own_episodes"},
    ),
    "grpo": policy_gradient("grpo", "grpo", GROUPS),
    "dr_grpo": policy_gradient("dr_grpo", "dr_grpo", GROUPS),
    "lite_ppo": policy_gradient("lite_ppo", "lite_ppo", GROUPS),
    "dapo": policy_gradient("dapo", "grpo", _DAPO),
    "gspo": policy_gradient("gspo", "grpo", GROUPS | TWICE),
    "cispo": policy_gradient("cispo", "grpo", _VARIED_GROUPS | _OVERLONG),
    "ppo": policy_gradient("ppo", "critic_advantage", ACTOR_CRITIC | kl_penalty(0.05)),
    "ppo_max": policy_gradient(
        "ppo_max", "critic_advantage", ACTOR_CRITIC | _NORMALIZE | kl_penalty(0.02) | {"critic_warmup": 10}
    ),
    "vapo": policy_gradient(
        "vapo", "vapo", ACTOR_CRITIC | GROUPS | {"group_size": 16, "stages.returns.lam": 1.0, "critic_warmup": 50}
    ),
    "rto": policy_gradient(
        "rto",
        "critic_advantage",
        ACTOR_CRITIC | _NORMALIZE | _reward(2, "dpo_credit") | kl_penalty(0.01) | {"roles.teacher.path": REQUIRED},
    ),
    "topr": policy_gradient("topr", "topr", GROUPS | {"source": "previous", "roles.previous.copy_every": 100}),
    "a_lol": offline(
        "a_lol",
        {
            "stages.advantage.fn": "jaxrl_lm.advantages:a_lol",
            "stages.advantage.heads": "critic",
            "roles.critic.path": REQUIRED,
        },
    ),
    "simple_po": policy_gradient("simple_po", "critic_advantage", ACTOR_CRITIC),
    "clip_cov": policy_gradient("clip_cov", "grpo", _VARIED_GROUPS),
    "kl_cov": policy_gradient("kl_cov", "grpo", _VARIED_GROUPS),
    "aent": policy_gradient(
        "aent", "grpo", GROUPS | {"stages.entropy_weight.fn": "jaxrl_lm.advantages:entropy_weight"}
    ),
    "high_entropy": policy_gradient(
        "high_entropy", "grpo", _DAPO | {"stages.advantage_1.fn": "jaxrl_lm.advantages:high_entropy"}
    ),
    "ttrl": policy_gradient(
        "ttrl",
        "grpo",
        GROUPS | _ANSWERS | kl_loss(0.001) | {"group_size": 32, "stages.reward.fn": "jaxrl_lm.rewards:majority_vote"},
    ),
    "qae": policy_gradient("qae", "qae", _DAPO),
    "canon": policy_gradient("canon", "canon", GROUPS | {"group_size": 16}),
    "seed_grpo": policy_gradient("seed_grpo", "seed_grpo", GROUPS | _ANSWERS),
    "unlikeliness": policy_gradient("unlikeliness", "grpo", _VARIED_GROUPS | _reward(1, "unlikeliness")),
}
