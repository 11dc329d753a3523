"""Kimi-K3, which transformers lacks, beside mlx-lm's, on checkpoints of random sizes."""

import json
import random

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax
from tests.helpers import assert_close, assign, check_engine, variables

pytestmark = pytest.mark.torch


def random_fields(seed):
    pick = random.Random(seed).choice
    linear = {"num_heads": pick([2, 4]), "head_dim": pick([6, 16]), "short_conv_kernel_size": pick([2, 4])}
    linear |= {"kda_layers": [1, 2, 4], "full_attn_layers": [3, 5], "gate_lower_bound": pick([-5.0, -0.5])}
    text = {
        **{"model_type": "kimi_linear", "vocab_size": 97, "hidden_size": pick([24, 40]), "num_hidden_layers": 5},
        **{"num_attention_heads": pick([2, 4]), "intermediate_size": 20},
        **{"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5},
        **{"linear_attn_config": linear | {"use_full_rank_gate": seed != 1}, "mla_use_output_gate": True},
        **{"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0},
        **{"attn_res_block_size": pick([2, 3]), "first_k_dense_replace": 1, "moe_intermediate_size": pick([6, 10])},
        **{"num_experts": 12, "num_experts_per_token": 3, "num_shared_experts": 2, "routed_scaling_factor": 1.3},
        **{"routed_expert_hidden_size": pick([10, 16]), "latent_moe_use_norm": True, "rms_norm_eps": 1e-4},
    }
    return {"model_type": "kimi_k3", "text_config": text}


def write_random(folder, seed):
    model, rng = moe_jax.create(random_fields(seed)), np.random.default_rng(seed)
    for path, variable in variables(model).items():
        spread = 0.2 if variable.ndim == 1 else variable.shape[-1] ** -0.5
        normal = rng.normal("norm" in path, spread, variable.shape)
        assign(variable, rng.uniform(-3, 1, variable.shape) if "log_rate" in path else normal)
    moe_jax.train.export(model, folder)
    return folder


def in_mlx(folder):
    """It reads the publisher's names, and refuses a tensor that is missing or unknown."""
    import mlx.core as mx
    from mlx_lm.models import kimi_k3

    model = kimi_k3.Model(kimi_k3.ModelArgs.from_dict(json.loads((folder / "config.json").read_text())))
    tensors = {name: mx.array(x) for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
    return model.load_weights(list(model.sanitize(tensors).items()), strict=True)


@pytest.mark.parametrize("layout", ["single", "tep2", "dep2"])
@pytest.mark.parametrize("seed", range(2))
def test_kimi_k3_agrees_with_mlx_lm(tmp_path, seed, layout):
    import mlx.core as mx
    import mlx.nn
    from mlx.utils import tree_flatten

    folder = write_random(tmp_path / "model", seed)
    theirs, ours = in_mlx(folder), moe_jax.load(folder, layout=layout)
    ids = text = np.random.default_rng(seed).integers(5, 97, (2, 70), np.int32)
    assert_close(ours(ids), theirs(mx.array(ids)), 1e-4)

    for _ in range(14):
        text = np.concatenate([text, np.array(theirs(mx.array(text)))[:, -1:].argmax(-1)], 1)
    check_engine(ours, ids, text[:, 70:].tolist())

    def loss():
        return mlx.nn.losses.cross_entropy(theirs(mx.array(ids))[:, :-1], mx.array(ids[:, 1:])).mean()

    wanted = tree_flatten(mlx.nn.value_and_grad(theirs.train(), loss)()[1])
    nnx.update(ours, nnx.jit(nnx.grad(lambda model: -model.log_probs(ids).mean()))(ours))
    moe_jax.train.export(ours, tmp_path / "gradient")
    gradients = dict(tree_flatten(in_mlx(tmp_path / "gradient").parameters()))
    largest = max(np.abs(value).max() for _, value in wanted)
    for name, value in wanted:
        if "correction_bias" not in name:
            allowed = 1e-3 * np.abs(value).max() + 1e-6 * largest
            np.testing.assert_allclose(gradients[name], value, rtol=0, atol=allowed, err_msg=name)
