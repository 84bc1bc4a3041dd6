import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_lm import hosts
from tests.hosts.threads import on_threads

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary(),
    lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(st.text() | st.integers(), x),
    max_leaves=12,
)


@given(PLAIN)
def test_plain_data_arrives_as_it_was_sent(value):
    assert repr(hosts.decode(hosts.encode(value))) == repr(value)


def test_arrays_keep_their_dtype_and_scalars_become_numbers():
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T / 7
    received, *rest = hosts.decode(hosts.encode([array, np.float32(0.5), np.True_, np.str_("a")]))
    np.testing.assert_array_equal(received, array, strict=True)
    assert repr(rest) == "[0.5, True, 'a']"


@pytest.mark.parametrize(
    "lengths",
    [(0, 1), (1008, 1009, 5), (3000, 2**20 + 2000, 2**20), (7, 2**24 + 5000, 2000, 0), (2**20, 0, 9, 2**20, 0)],
)
def test_messages_of_any_lengths_arrive_and_are_not_padded_to_the_longest(lengths, monkeypatch):
    messages = [np.random.default_rng(host).bytes(length) for host, length in enumerate(lengths)]
    results, carried = on_threads(monkeypatch, hosts.exchange, messages)
    assert all(x == messages for x in results)
    assert carried <= 2 * sum(lengths) + 2**16


@pytest.mark.parametrize("host_count", [1, 2, 3, 64])
def test_the_shares_are_even_and_cover_every_item_once(host_count, monkeypatch):
    def share(count, index):
        monkeypatch.setattr(
            hosts, "jax", types.SimpleNamespace(process_index=lambda: index, process_count=lambda: host_count)
        )
        with hosts.sharing():
            return hosts.own_share(count)

    for count in (0, 1, 5, 64, 131):
        shares = [share(count, index) for index in range(host_count)]
        assert [i for x in shares for i in x] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
