"""The config keys of environments. Any other key under `env` is an argument of `env.fn`."""

from ml_collections import ConfigDict

from jaxrl_lm.config._kinds import COUNT, FLAG, FUNCTION, POSITIVE, Key, Kind

_SECONDS = Kind("above 0, or None", lambda x: x is None or POSITIVE.accepts(x))

KEYS = {
    "env.fn": Key(None, Kind("FILE.py:NAME, module:NAME, a class or a factory", FUNCTION.accepts, is_text=True)),
    "env.max_turns": Key(10, COUNT),
    "env.timeout": Key(60.0, _SECONDS, may_change=True),
    "env.chat": Key(True, FLAG),
    "env.problems": Key(10_000, COUNT),
    "env.branch": Key(False, FLAG),
    "history": Key(None, COUNT),
}


def unused(config: ConfigDict) -> dict[str, str]:
    """The keys that would have no effect in this config, each with the reason."""
    if config.env.fn is None:
        names = [f"env.{name}" for name in config.env] + ["history"] * (config.source != "data")
        return dict.fromkeys(names, "no env.fn is set")
    if config.source == "data":
        return {"env.fn": "this method learns from the data's responses"}
    return {} if config.data.path is None else {"env.problems": "the rows of data.path are the problems"}
