"""Hosts that each pad their own groups end with the batch that one host makes of them all."""

import itertools

import numpy as np
import pytest

from jaxrl_lm import UserError, hosts
from jaxrl_lm.hosts import decode, encode
from jaxrl_lm.rollouts import (
    BatchLayout,
    Episode,
    Group,
    RoleTokenizer,
    Row,
    from_bytes,
    pad_to_layout,
    to_arrays,
    to_bytes,
)
from jaxrl_lm.rollouts._episode import Score
from jaxrl_lm.training import _rollouts
from jaxrl_lm.training._rollouts import StreamBatch, all_gather_batch
from tests.hosts.threads import on_threads

CODEC = RoleTokenizer("policy", None, (2,), 50, "policy", True)


def random_episode(rng, row):
    def ids(least=1):
        return rng.integers(0, 50, rng.integers(least, 12)).tolist()

    def maybe(chance=0.15):
        return rng.random() < chance

    x = Episode(CODEC, row, "Hi", tuple(ids()) if maybe() else (3, row.id))
    if maybe():
        x = x.observe(ids())
    for _ in range(rng.choice([0, 1, 1, 1, 3])):
        tokens, allowed = ids(), tuple(range(50)) if maybe() else None
        logp = -rng.random(len(tokens), np.float32).round(1)
        x = x._with_sample(tokens, logp, rng.choice(["length", "string"]).item(), allowed, ("policy", 1.0, 0))
        x = x.observe(ids()) if maybe(0.4) else x
    size = len(x.token_ids)
    values = {"reward": rng.normal(size=size) if maybe() else 1.0} if maybe(0.97) else {}
    values |= {"weight": rng.choice([True, 2, 0.5]) if maybe(0.5) else np.arange(size)} if maybe(0.05) else {}
    values |= {"turn": np.arange(size)} if maybe(0.02) else {}
    score = Score((0, int(rng.integers(99))), {"a": 0.5}, "42", {}, {}) if maybe(0.05) else None
    return Episode(**{name: getattr(x, name) for name in x.__dataclass_fields__} | {"_score": score}).replace(**values)


def random_group(rng, number):
    row, arrays = Row(number + 1, number, "Hi", {}), {"level": rng.random(2)} if rng.random() < 0.2 else {}
    return Group([random_episode(rng, row) for _ in range(rng.integers(1, 5))], **arrays)


@pytest.mark.parametrize("value", [2**40, [2**31, 3]])
def test_a_whole_number_that_would_wrap_around_is_refused(value):
    episode = Episode(CODEC, None, "Hi", (3,))._with_sample([4, 5], [0.0, 0.0], "length", None, None)
    for group in ([episode.replace(seed=value)], Group([episode], seed=value)):
        with pytest.raises(UserError, match="seed has a whole number that does not fit"):
            to_arrays([group])


@pytest.mark.parametrize("seed", range(40))
def test_the_joined_batch_is_that_of_all_groups(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    groups = [random_group(rng, number) for number in range(rng.integers(8))]
    bounds = [0, *sorted(rng.integers(len(groups) + 1, size=2)), len(groups)]
    shares = [groups[start:stop] for start, stop in itertools.pairwise(bounds)]
    layout = BatchLayout.joined([BatchLayout(*decode(encode(BatchLayout.of(own)))) for own in shares])
    shape = tuple(size + int(rng.integers(2)) for size in layout.shape)

    def pad(own):
        arrays = pad_to_layout(own, layout._replace(shape=(len(own), *shape[1:])))
        return all_gather_batch(lambda: StreamBatch.of(own, arrays), pad_to_layout([], layout._replace(shape=shape)))

    monkeypatch.setattr(_rollouts, "gather", lambda fn: list(map(decode, hosts.exchange(encode(fn())))))
    expected = StreamBatch.of(groups, to_arrays(groups, shape))
    for batch in on_threads(monkeypatch, pad, shares)[0]:
        assert (batch.groups, batch.rows, batch.origins) == (expected.groups, expected.rows, expected.origins)
        assert batch.arrays.keys() == expected.arrays.keys()
        for name, x in expected.arrays.items():
            np.testing.assert_array_equal(batch.arrays[name], x, strict=True, err_msg=name)
    assert from_bytes(to_bytes(groups), {"policy": CODEC}) == groups
