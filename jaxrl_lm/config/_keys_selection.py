"""The config keys under `selection` and `segments`."""

from jaxrl_lm.config._kinds import COUNT, FUNCTION, SHARE, Key, Kind

_COUNT_OR_NONE = Kind(f"{COUNT.expected}, or None", lambda x: x is None or COUNT.accepts(x))

KEYS = {
    "selection.priority.fn": Key(None, FUNCTION),
    "selection.priority.candidates": Key(1, COUNT),
    "selection.keep.fn": Key(None, FUNCTION),
    "selection.keep.rounds": Key(10, COUNT),
    "selection.pick.fn": Key(None, FUNCTION),
    "selection.pick.samples": Key(None, COUNT),
    "selection.replay.fn": Key(None, FUNCTION),
    "selection.replay.count": Key(8, COUNT),
    "selection.replay.capacity": Key(32, COUNT),
    "selection.replay.max_tokens": Key(50_000_000, _COUNT_OR_NONE, may_change=True),
    "segments.samples": Key(4, COUNT),
    "segments.interval": Key(5, COUNT),
    "segments.threshold": Key(0.9, SHARE),
}
