"""Rollout programs say how episodes are made. This has what they handle, and the built-in ones.

The names in `__all__` are public. The others serve the trainer and `jaxrl_lm.run`.
"""

from jaxrl_lm.rollouts._environments import (
    EnvSettings,
    PlayedEpisode,
    branched,
    in_environment,
    play_group,
    with_fresh_seed,
)
from jaxrl_lm.rollouts._episode import Episode, Group, given_episode
from jaxrl_lm.rollouts._inputs import RolloutInputs, RolloutSettings, make_role_tokenizers
from jaxrl_lm.rollouts._lag import advance_group, lagged
from jaxrl_lm.rollouts._lm import LM, SampleDefaults
from jaxrl_lm.rollouts._log import RolloutLog
from jaxrl_lm.rollouts._padding import (
    BatchLayout,
    Shape,
    as_trajectories,
    best_first,
    is_fully_compared,
    pad_to_layout,
    shape_of,
    to_arrays,
)
from jaxrl_lm.rollouts._plain import from_bytes, run_length_decode, run_length_encode, to_bytes
from jaxrl_lm.rollouts._program import Program, as_groups
from jaxrl_lm.rollouts._programs import (
    given,
    sampled,
    scored,
    unscored,
    with_auxiliary,
    with_mismatched,
    with_reference_rewards,
    with_segment_values,
)
from jaxrl_lm.rollouts._replay import REPLAY_BUFFER, ReplayBuffer, with_replay
from jaxrl_lm.rollouts._row import RoleTokenizer, Row
from jaxrl_lm.rollouts._selection import picked, selected
from jaxrl_lm.rollouts._session import RolloutOutputs, run_programs

__all__ = ["LM", "Episode", "Group", "Row", "best_first", "sampled", "to_arrays"]
