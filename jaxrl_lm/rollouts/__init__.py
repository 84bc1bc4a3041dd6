"""Rollout programs say how episodes are made. This has what they handle, and the built-in ones.

The names in `__all__` are public. The others serve the trainer and `jaxrl_lm.run`.
"""

from jaxrl_lm.rollouts._batch_programs import (
    REPLAY_BUFFER,
    ReplayBuffer,
    advance_group,
    lagged,
    picked,
    selected,
    with_replay,
)
from jaxrl_lm.rollouts._episode import Episode, Group, given_episode
from jaxrl_lm.rollouts._group_programs import (
    EnvSettings,
    PlayedEpisode,
    branched,
    given,
    in_environment,
    play_group,
    sampled,
    scored,
    unscored,
    with_auxiliary,
    with_fresh_seed,
    with_mismatched,
    with_reference_rewards,
    with_segment_values,
)
from jaxrl_lm.rollouts._jobs import Program, as_groups
from jaxrl_lm.rollouts._lm import LM, SampleDefaults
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
from jaxrl_lm.rollouts._row import RoleTokenizer, Row, make_role_tokenizers
from jaxrl_lm.rollouts._services import RolloutLog
from jaxrl_lm.rollouts._session import RolloutInputs, RolloutOutputs, RolloutSettings, run_programs
from jaxrl_lm.rollouts._state import from_bytes, run_length_decode, run_length_encode, to_bytes

__all__ = ["LM", "Episode", "Group", "Row", "best_first", "sampled", "to_arrays"]
