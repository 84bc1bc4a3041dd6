"""Hosts as threads of one process, with the two collectives that `exchange` uses."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxrl_lm import hosts


def on_threads(monkeypatch, fn, inputs):
    """`fn` of each host's input, and how many bytes the collectives gave to one host."""
    own, barrier, posted, carried = threading.local(), threading.Barrier(len(inputs), timeout=60), {}, []

    def all_gather(words):
        posted[own.index] = words
        barrier.wait()
        rows = np.stack([posted[host] for host in sorted(posted, reverse=True)])  # Devices need not be in order.
        barrier.wait()
        return rows

    def counted(result):
        carried.append(result.nbytes)
        return result

    def play(index):
        own.index = index
        return fn(inputs[index])

    collectives = types.SimpleNamespace(
        process_allgather=lambda words: counted(all_gather(words)),
        broadcast_one_to_all=lambda words, is_source: counted(all_gather(words * is_source).sum(0, np.uint32)),
    )
    monkeypatch.setattr(hosts, "multihost_utils", collectives)
    monkeypatch.setattr(hosts.jax, "process_index", lambda: own.index)
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(play, range(len(inputs)))), sum(carried) / len(inputs)
