"""Building blocks for losses on the token-level MDP.

Arrays have the shape `[B, G, T]`: B prompts, G episodes per prompt, T actions. `mask` is true on real actions.
"""

from jaxrl_lm.mdp._bellman import bellman_residual, soft_advantage, soft_backup, soft_q, soft_value, td_target
from jaxrl_lm.mdp._kinds import GREEDY, MISMATCHED, MIXTURE, OWN, REFERENCE, REPLAYED, is_auxiliary, of_kind
from jaxrl_lm.mdp._ratios import (
    Comparison,
    decoupled_logp,
    episode_ratio,
    implicit_reward,
    importance_ratio,
    is_clipped,
    kl_k1,
    kl_k2,
    kl_k3,
    length_ratio,
    log_odds,
)
from jaxrl_lm.mdp._reductions import (
    Aggregate,
    any_differ,
    budget_mean,
    centered,
    deviations,
    episode_mean,
    episode_sum,
    gaps,
    group_mean,
    length_mean,
    masked_mean,
    masked_sum,
    mean_where,
    over_std,
    pair_mean,
    real_pairs,
    spread,
    standardized,
    token_mean,
    unit_of,
)
from jaxrl_lm.mdp._returns import (
    at_last_action,
    discounted_returns,
    is_last,
    lambda_returns,
    next_value,
    potential_shaping,
)
from jaxrl_lm.mdp._settings import check_range, share_of
from jaxrl_lm.mdp._turns import ends_turn, starts_turn, turn_sum

__all__ = [
    "at_last_action",
    "bellman_residual",
    "budget_mean",
    "decoupled_logp",
    "discounted_returns",
    "episode_mean",
    "episode_ratio",
    "episode_sum",
    "group_mean",
    "implicit_reward",
    "importance_ratio",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "lambda_returns",
    "length_mean",
    "length_ratio",
    "log_odds",
    "masked_mean",
    "masked_sum",
    "next_value",
    "pair_mean",
    "potential_shaping",
    "soft_advantage",
    "soft_backup",
    "soft_q",
    "soft_value",
    "td_target",
    "token_mean",
]
