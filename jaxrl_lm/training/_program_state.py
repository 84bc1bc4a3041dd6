"""A rollout program's `state` as a checkpoint holds it."""

import base64
from collections.abc import Mapping
from typing import Any

from jaxrl_lm.rollouts import REPLAY_BUFFER, Episode, ReplayBuffer, RoleTokenizer, from_bytes, given_episode, to_bytes
from jaxrl_lm.runtime import Trajectory
from jaxrl_lm.training._arrays import POLICY


def store_state(state: Mapping[Any, Any]) -> dict[str, str]:
    """The entries to add to a checkpoint's progress."""
    return {"state": base64.b64encode(to_bytes(state)).decode()} if state else {}


def restore_state(progress: Mapping[str, Any], codecs: Mapping[str, RoleTokenizer]) -> dict[Any, Any]:
    """The inverse. Earlier releases stored a replay buffer as lists of episodes by row, perhaps without a state."""
    state = from_bytes(base64.b64decode(progress["state"]), codecs) if "state" in progress else {}
    if "buffer" in progress:
        rows = progress["buffer"].items()
        state[REPLAY_BUFFER] = {int(row): [_replayed(x, codecs[POLICY]) for x in entries] for row, entries in rows}
    if any(isinstance(key, int) for key in state.get(REPLAY_BUFFER, ())):
        by_row, state[REPLAY_BUFFER] = state[REPLAY_BUFFER], {}
        ReplayBuffer(state[REPLAY_BUFFER], codecs).add(by_row)
    return state


def _replayed(entry: Mapping[str, Any], codec: RoleTokenizer) -> Episode:
    """It was stored without its prompt, so it follows that of the group which it joins."""
    episode = given_episode(codec, "", (), Trajectory(**entry["episode"]), None, None)
    return episode.replace(reward=entry["reward"], sampler_logp=entry["sampler_logp"])
