import jax
import pytest

from jaxrl_lm.runtime import compiler_options, outermost_readouts


@pytest.fixture
def forget_programs():
    """Those that were traced for a simulated TPU must not reach other tests."""
    yield
    compiler_options.cache_clear()
    outermost_readouts.cache_clear()
    jax.clear_caches()
