import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.runtime import sum_results
from tests.helpers import single_device


def test_on_a_cpu_no_program_is_queued_while_the_one_before_still_holds_its_memory():
    slow = jax.jit(lambda x: {"y": jax.lax.fori_loop(0, 20, lambda _, y: y @ jnp.eye(256), jnp.full((256, 256), x))})
    results = []

    def program(x):
        assert all(result["y"].is_ready() for result in results)
        results.append(slow(x))
        return results[-1]

    np.testing.assert_array_equal(sum_results(single_device(), program, [1.0, 2.0, 4.0])["y"], 7)
