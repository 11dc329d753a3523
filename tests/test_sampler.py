import jax
import numpy as np
import pytest

from moe_jax import MoEJaxError, SamplingParams
from moe_jax.engine.sampler import Draws, sample
from tests.helpers import assert_close

ROWS = 20_000
PROBS = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


def draw(temperature=1.0, top_k=0, top_p=1.0, probs=PROBS):
    def column(value, dtype):
        return np.full(ROWS, value, dtype)

    draws = Draws(
        *(column(temperature, np.float32), column(top_k, np.int32), column(top_p, np.float32)),
        *(np.ones((ROWS, 2), np.uint32), np.arange(ROWS, dtype=np.int32), column(True, bool)),
    )
    return jax.device_get(jax.jit(sample)(np.tile(np.log(probs, dtype=np.float32) + 7, (ROWS, 1)), draws))


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-4}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, PROBS**2),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0]),  # 0.4 is 57% of what top-k leaves.
    ],
)
def test_tokens_follow_the_filtered_distribution(values, weights):
    shares, wanted = np.bincount(draw(**values).tokens, minlength=5) / ROWS, np.divide(weights, np.sum(weights))
    np.testing.assert_array_equal(shares > 0, wanted > 0)
    np.testing.assert_allclose(shares, wanted, atol=0.015)


def test_logprobs_are_from_before_the_temperature():
    samples = draw(temperature=3.0)
    assert_close(samples.logprob, np.log(PROBS)[samples.tokens])
    np.testing.assert_array_equal(samples.rank, np.array([4, 1, 5, 2, 3])[samples.tokens])
    assert samples.top_tokens[0].tolist() == [1, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, float("nan"), float("inf"), "hot", None)],
        *[("max_tokens", value) for value in (0, 1.5, True)],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("n", 0), ("seed", -1), ("logprobs", 21)],
        *[("stop", ""), ("stop_token_ids", [-1])],
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(MoEJaxError, match=rf"Invalid {name}(\[0\])? "):
        SamplingParams(**{name: value})


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(MoEJaxError, match="Did you mean 'max_tokens'"):
        SamplingParams(max_new_tokens=3)
