"""The published Granite model against transformers."""

import json

import pytest

import moe_jax
from tests.helpers import FIXTURES, greedy

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("layout", ["single", "dep4", "tep4", "dtp2ep2"])
def test_float32_greedy_output_is_exactly_that_of_transformers(layout):
    rows = [json.loads(line) for line in (FIXTURES / "granite-1b" / "greedy.jsonl").read_text("utf-8").splitlines()]
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    llm = moe_jax.LLM(name, layout=layout, dtype="float32", kv_cache={"max_tokens": 512})
    outputs = llm.generate([row["prompt"] for row in rows], greedy(16, ignore_eos=False))
    assert [{"prompt": o.prompt, "token_ids": o.token_ids, "text": o.text} for o in outputs] == rows
