"""Rollout programs say how episodes are made. This has what they handle, and the built-in ones.

The names in `__all__` are public. The others serve the trainer and `jaxrl_lm.run`.
"""

from jaxrl_lm.rollouts._environments import Game, Played, branched, in_environment, play_group, with_fresh_seed
from jaxrl_lm.rollouts._episode import Episode, Group, given_episode
from jaxrl_lm.rollouts._inputs import Inputs, Settings, make_codecs
from jaxrl_lm.rollouts._lag import advanced, lagged
from jaxrl_lm.rollouts._lm import LM, Defaults
from jaxrl_lm.rollouts._log import Log
from jaxrl_lm.rollouts._padding import (
    Layout,
    Shape,
    as_trajectories,
    best_first,
    in_layout,
    shape_of,
    to_arrays,
    were_compared,
)
from jaxrl_lm.rollouts._plain import as_runs, from_bytes, from_runs, to_bytes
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
from jaxrl_lm.rollouts._row import Codec, Row
from jaxrl_lm.rollouts._selection import picked, selected
from jaxrl_lm.rollouts._session import Outputs, run_programs

__all__ = ["LM", "Episode", "Group", "Row", "best_first", "sampled", "to_arrays"]
