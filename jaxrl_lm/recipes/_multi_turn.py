"""Recipes for episodes of several turns: played in an environment, or logged."""

from jaxrl_lm.config import REQUIRED
from jaxrl_lm.recipes._parts import CRITIC, Settings, offline, online
from jaxrl_lm.recipes._policy_gradient import ACTOR_CRITIC, GROUPS, TWICE, kl_penalty, policy_gradient

_CLONING: Settings = {"optimizer.learning_rate": 2e-5}
_POAD: Settings = {
    "stages.returns.fn": "jaxrl_lm.advantages:turn_lambda_return",
    "loss.plus.entropy.fn": "jaxrl_lm.losses:entropy_bonus",
    "loss.plus.entropy.weight": 0.01,
}
_ARCHER: Settings = {"roles.target.follows": "critic", "roles.target.follow_rate": 0.1, "critic_warmup": 20}

RECIPES = {
    "bc": offline("bc", _CLONING | {"data.drop_ties": False}),
    "filtered_bc": offline("filtered_bc", _CLONING | {"loss.threshold": REQUIRED}),
    "loop": policy_gradient("loop", "rloo", GROUPS | TWICE | {"group_size": 6}),
    "empg": policy_gradient("empg", "grpo", GROUPS | {"stages.advantage_1.fn": "jaxrl_lm.advantages:empg"}),
    "poad": policy_gradient("poad", "critic_advantage", ACTOR_CRITIC | _POAD),
    "archer": online("archer", CRITIC | _ARCHER),
    "refuel": online("refuel", kl_penalty(0.05) | {"group_size": 2, "env.fn": REQUIRED, "env.branch": True}),
}
