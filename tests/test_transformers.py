"""Checkpoints of random sizes, which transformers writes, runs, and reads back after our export. It needs torch."""

import contextlib
import json
import re
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests import quantised_files
from tests.helpers import FIXTURES, assert_close, check_engine, copy_checkpoint, expected, perturb_adapters
from tests.random_models import EAGER, FAMILIES, IMAGE_TOKEN, MULTIMODAL, NEWER, auto_class, random_fields, random_model

pytestmark = pytest.mark.torch

LAYOUTS = list(enumerate(["single", "dep2", "tep2"]))  # Each with a seed of its own.
GRIDS = np.array([[1, 2, 6], [1, 10, 4]])


@pytest.fixture
def torch():
    import torch

    with torch.no_grad():
        yield torch


def read_back(kind, model, folder):
    moe_jax.train.export(model, folder)
    theirs, report = auto_class(kind).from_pretrained(folder, **EAGER, output_loading_info=True)
    assert not any(report.values()), report
    return theirs


@pytest.mark.parametrize(
    ("kind", "seed", "layout"),
    [(kind, *case) for kind in FAMILIES for case in LAYOUTS]
    + [(kind, seed + 3, layout) for kind in NEWER for seed, layout in LAYOUTS],
)
def test_a_family_agrees_with_transformers(torch, tmp_path, kind, seed, layout):
    """The second checkpoint has transformers' own names and fused experts, and the others the publisher's."""
    theirs = random_model(torch, kind, seed)
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=seed != 1)
    ours = moe_jax.load(tmp_path / "theirs", layout=layout)
    ids = text = torch.randint(5, 97, (2, 70))
    logits = theirs(ids, use_cache=False).logits
    assert_close(ours(ids.numpy()), logits, 1e-4)
    assert_close(read_back(kind, ours, tmp_path / "ours")(ids, use_cache=False).logits, logits, 1e-6)

    for _ in range(14):
        scores = theirs(text, use_cache=False).logits[:, -1:]
        text = torch.cat([text, scores.index_fill(2, torch.tensor(IMAGE_TOKEN), -torch.inf).argmax(-1)], 1)
    check_engine(ours, ids.numpy(), text[:, 70:].tolist(), logit_bias={IMAGE_TOKEN: -100})

    # Our gradient goes to transformers as a checkpoint, to be named as its own is.
    with torch.enable_grad():
        logits = theirs(ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    nnx.update(ours, nnx.jit(nnx.grad(lambda model: -model.log_probs(ids.numpy()).mean()))(ours))
    gradients = dict(read_back(kind, ours, tmp_path / "gradient").named_parameters())
    largest = max(value.grad.abs().max().item() for value in theirs.parameters() if value.grad is not None)
    for name, value in theirs.named_parameters():
        if value.grad is not None and "ngram_embedding" not in name:  # That table is not trained.
            share = 1e-3 if ".ple." in name else 2e-4  # The n-grams' gate has a square root, which is steep near zero.
            allowed = share * value.grad.abs().max().item() + 1e-6 * largest
            np.testing.assert_allclose(gradients[name], value.grad, rtol=0, atol=allowed, err_msg=name)


@pytest.mark.parametrize(("seed", "layout"), LAYOUTS)
def test_kimis_images_agree_with_transformers(torch, tmp_path, seed, layout):
    theirs = random_model(torch, "kimi_k25", seed)
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=seed != 1)
    ours, ids = moe_jax.load(tmp_path / "theirs", layout=layout), torch.randint(5, 97, (2, 20))
    ids[0, 4:7] = ids[1, 2:12] = IMAGE_TOKEN
    with torch.enable_grad():
        pixels, grids = torch.randn(52, 3, 3, 3, requires_grad=True), torch.tensor(GRIDS)
        logits = theirs(ids, pixel_values=pixels, image_grid_thw=grids).logits
        logits.sin().sum().backward()

    def our_logits(pixels):
        return ours(ids.numpy(), pixel_values=pixels, image_grid_thw=GRIDS)

    assert_close(our_logits(pixels.numpy()), logits, 1e-4)
    assert_close(jax.grad(lambda x: jax.numpy.sin(our_logits(x)).sum())(pixels.numpy()), pixels.grad, 1e-3)
    exported = read_back("kimi_k25", ours, tmp_path / "ours")
    assert_close(exported(ids, pixel_values=pixels, image_grid_thw=grids).logits, logits, 1e-5)


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind == "kimi_k25" or kind not in MULTIMODAL])
def test_transformers_reads_a_created_model_and_has_its_hidden_states_and_its_spread(torch, tmp_path, kind):
    """The other multimodal families' towers are not ours to make."""
    fields = random_fields(kind, 0)
    fields.get("text_config", fields)["initializer_range"] = 0.2
    ours, ids = moe_jax.create(fields | {"model_type": kind}), torch.randint(5, 97, (2, 20))
    theirs = read_back(kind, ours, tmp_path / "ours")
    theirs.config.get_text_config().tie_last_hidden_states = theirs.config.tie_last_hidden_states = False
    outputs, hidden = theirs(ids, use_cache=False, output_hidden_states=True), ours.hidden_states(ids.numpy())
    if ours.config.residual is None:  # transformers gives several streams as they are.
        assert_close(hidden, torch.stack(outputs.hidden_states), 1e-4)
    assert_close(ours.unembed(hidden[-1]), outputs.logits, 1e-4)
    fresh = auto_class(kind).from_config(theirs.config, **EAGER).state_dict()
    for name, value in theirs.state_dict().items():
        is_mambas_output = kind == "nemotron_h" and "out_proj" in name  # transformers draws it smaller.
        if value.is_floating_point() and not is_mambas_output and not re.search("vision|projector|A_log", name):
            assert (value.std() > 0) == (fresh[name].std() > 0), name
            assert value.numel() < 200 or value.std().item() == pytest.approx(fresh[name].std().item(), rel=0.3), name
            assert value.std() > 0 or value.equal(fresh[name]), name


@pytest.mark.parametrize(
    "kind", ["llama", "qwen2", "qwen3", "deepseek_v3", "gpt_oss", "qwen3_next", "kimi_k25", *NEWER]
)
def test_transformers_reads_an_upcycled_or_a_pruned_model(torch, tmp_path, kind):
    fields = random_fields(kind, 0)
    if kind == "deepseek_v4":  # A layer that routes by token id cannot be pruned.
        fields["mlp_layer_types"] = ["moe"] * fields["num_hidden_layers"]
    (theirs := random_model(torch, kind, 0, fields)).save_pretrained(tmp_path / "theirs")
    if kind == "qwen3":  # Qwen3-MoE has a window in all its layers or in none.
        copy_checkpoint(tmp_path / "theirs", tmp_path / "no_windows", use_sliding_window=False, layer_types=...)
        theirs = auto_class(kind).from_pretrained(tmp_path / "no_windows", **EAGER)
    ours, ids = moe_jax.load(theirs.name_or_path or tmp_path / "theirs"), torch.randint(5, 97, (2, 20))
    if ours.moe_layer_ids:
        ours = moe_jax.surgery.prune(ours, [[0, 1, 4, 6, 8, 9]] * len(ours.moe_layer_ids))
    else:
        ours = moe_jax.surgery.upcycle(ours, 4, 2)
        assert_close(ours(ids.numpy()), theirs(ids).logits, 1e-4)
    assert_close(ours(ids.numpy()), read_back(kind, ours, tmp_path / "ours")(ids, use_cache=False).logits, 1e-4)


ADAPTED = ["granitemoe", "gpt_oss", "mixtral", "deepseek_v3", "qwen3_next", "qwen3_5_moe", "kimi_k25", "llama", *NEWER]
EVERYTHING = ["all-linear", "embedding", "head"]


def saved_base(torch, folder, kind, tied=None):
    fields = random_fields(kind, 0)
    for section in (fields, fields.get("text_config", {})) if tied is not None else ():
        section["tie_word_embeddings"] = tied
    random_model(torch, kind, 0, fields).save_pretrained(folder)
    return auto_class(kind).from_pretrained(folder, **EAGER)


def check_logits(torch, ours, theirs):
    ids = torch.randint(5, 97, (2, 20))
    assert_close(ours(ids.numpy()), theirs(ids, use_cache=False).logits, 1e-4)


def check_peft_reads_ours(torch, folder, base, **settings):
    """Returns PEFT's model. It must find a place for each tensor, and a tensor for each place."""
    import peft

    moe_jax.train.add_lora(ours := moe_jax.load(folder / "base"), 3, alpha=5, **settings)
    moe_jax.train.export_adapter(perturb_adapters(ours), folder / "ours")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|no parameter was matched)")
        theirs = peft.PeftModel.from_pretrained(base, folder / "ours", is_trainable=True).eval()
    check_logits(torch, ours, theirs)
    return ours, theirs


def check_we_read_pefts(torch, folder, theirs, layout=None, **options):
    for value in theirs.parameters():
        if value.requires_grad:
            value += 0.05 * torch.randn_like(value)
    theirs.save_pretrained(folder / "theirs", **options)
    check_logits(torch, ours := moe_jax.load(folder / "base", adapter=folder / "theirs", layout=layout), theirs.eval())
    return ours


@pytest.mark.parametrize("kind", ADAPTED)
def test_peft_reads_our_adapter_and_we_read_one_that_it_saves(torch, tmp_path, kind):
    import peft

    ours, theirs = check_peft_reads_ours(
        torch, tmp_path, saved_base(torch, tmp_path / "base", kind), targets=EVERYTHING
    )
    if kind not in ("kimi_k25", "glm5_next", "minimax_m3_vl"):
        # This finds the base by its name, and loads it as AutoModelForCausalLM does.
        check_logits(torch, ours, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", **EAGER))
    check_we_read_pefts(torch, tmp_path, theirs)


# PEFT's own `all-linear` fails on the other two.
@pytest.mark.parametrize("kind", [kind for kind in ADAPTED if kind not in ("deepseek_v4", "nemotron_h")])
def test_pefts_all_linear_gives_its_logits_here_and_again_after_our_export(torch, tmp_path, kind):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", exclude_modules=".*(vis|projector).*")
    theirs = peft.get_peft_model(saved_base(torch, tmp_path / "base", kind), config)
    moe_jax.train.export_adapter(ours := check_we_read_pefts(torch, tmp_path, theirs), tmp_path / "ours")
    base = auto_class(kind).from_pretrained(tmp_path / "base", **EAGER)
    check_logits(torch, ours, peft.PeftModel.from_pretrained(base, tmp_path / "ours"))


@pytest.mark.parametrize(
    ("kind", "saved"),
    [(kind, ["norms", "router", "head", "embedding"]) for kind in ADAPTED if kind != "llama"]
    + [
        ("gpt_oss", ["layers.1.moe"]),
        ("deepseek_v3", ["layers.0.attention", "experts"]),
        ("kimi_linear", ["attention"]),
    ],
)
def test_modules_to_save_go_both_ways(torch, tmp_path, kind, saved):
    base = saved_base(torch, tmp_path / "base", kind)
    _, theirs = check_peft_reads_ours(torch, tmp_path, base, targets="all-linear", modules_to_save=saved)
    check_we_read_pefts(torch, tmp_path, theirs)


@pytest.mark.parametrize("stays_tied", [False, True])
@pytest.mark.parametrize(
    ("adapted", "saved"), [(["head"], []), (["embedding"], []), ([], ["head"]), ([], ["embedding", "head"])]
)
def test_tied_embeddings_are_handled_as_peft_handles_them(torch, tmp_path, adapted, saved, stays_tied):
    import peft

    names, base = {"embedding": "embed_tokens", "head": "lm_head"}, saved_base(torch, tmp_path / "base", "llama", True)
    settings = {"targets": ["mlp", *adapted], "modules_to_save": saved, "ensure_weight_tying": stays_tied}
    ours, theirs = check_peft_reads_ours(torch, tmp_path, base, **settings)
    assert (ours.head is None) == stays_tied
    check_logits(torch, ours, read_back("llama", ours, tmp_path / "merged"))

    settings = {"target_modules": ["up_proj", *map(names.get, adapted)], "modules_to_save": [*map(names.get, saved)]}
    config = peft.LoraConfig(r=3, ensure_weight_tying=stays_tied, **settings)
    theirs = peft.get_peft_model(auto_class("llama").from_pretrained(tmp_path / "base", **EAGER), config)
    assert (check_we_read_pefts(torch, tmp_path, theirs, "tep2").head is None) == stays_tied


@pytest.mark.parametrize("tied", [False, True])
def test_rows_that_were_given_to_new_tokens_come_with_the_adapter(torch, tmp_path, tied):
    import peft

    base = saved_base(torch, tmp_path / "base", "llama", tied)
    base.get_input_embeddings().weight[5:50].normal_(0, 0.3)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["up_proj", "embed_tokens"]))
    moe_jax.train.export_adapter(ours := check_we_read_pefts(torch, tmp_path, theirs), tmp_path / "ours")
    check_logits(torch, moe_jax.load(tmp_path / "base", adapter=tmp_path / "ours"), theirs)
    assert isinstance(ours.head.weight, nnx.LoRAParam) == tied


# Sizes that whole groups of 32 fill, on two ranks too. Some are more than a block of 128, and not a multiple of it.
PACKABLE = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 192, "moe_intermediate_size": 64}
PACKABLE |= {"shared_expert_intermediate_size": 64, "num_hidden_layers": 2, "attention_bias": False}
PACKABLE_IF_THERE = {
    "head_dim": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "v_head_dim": 16,
    "index_topk_pattern": "FS",
}
PACKABLE_IF_THERE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
PACKABLE_IF_THERE |= {"linear_num_value_heads": 4, "linear_num_heads": 2, "linear_head_dim": 16, "index_head_dim": 16}
PACKABLE_IF_THERE |= {"mamba_head_dim": 8, "global_head_dim": 32, "o_lora_rank": 16}
PACKABLE_IF_THERE |= dict.fromkeys(["hc_lowrank", "ple_embed_dim", "moe_latent_size", "dense_intermediate_size"], 32)
PACKABLE_IF_THERE |= dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 32)


def packable_model(torch, kind, **changes):
    fields = random_fields(kind, 0)
    text = fields.get("text_config", fields)
    text |= PACKABLE | {name: value for name, value in PACKABLE_IF_THERE.items() if name in text} | changes
    if kind in FAMILIES[FAMILIES.index(NEWER[0]) :]:  # Their fields describe three layers.
        text["num_hidden_layers"] = 3
    if kind != "deepseek_v4" and "minimax_m3" not in kind:
        text["num_key_value_heads"] = 4 if "kv_lora_rank" in text else 2
    return random_model(torch, kind, 0, fields | {"tie_word_embeddings": text["tie_word_embeddings"]})


def loaded_by_transformers(kind, folder):
    theirs, report = auto_class(kind).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return theirs


GRANITES = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.1, "logits_scaling": 6}
PACKED = [("granitemoe", name, tied) for name in ("int4", "int4-all", "int8", "fp8") for tied in (True, False)]
PACKED += [
    (kind, name, bool(index % 2))
    for index, kind in enumerate(kind for kind in FAMILIES if kind not in ("granitemoe", "gpt_oss"))
    for name in ("int4-all", "fp8")
]


@pytest.mark.parametrize(("kind", "quantize", "tied"), PACKED)
def test_transformers_reads_a_packed_export(torch, tmp_path, caplog, kind, quantize, tied):
    """A tied model's source has transformers' own names and fused experts."""
    source = packable_model(torch, kind, tie_word_embeddings=tied, **GRANITES if kind == "granitemoe" else {})
    source.save_pretrained(tmp_path / "source", save_original_format=not tied)
    ours, ids = moe_jax.load(tmp_path / "source", quantize=quantize), torch.randint(5, 97, (2, 8))
    moe_jax.train.export(ours, tmp_path / "out", packed=True)
    logits, is_warned = ours(ids.numpy()), "transformers cannot read this family" in caplog.text
    assert is_warned or "transformers cannot" not in caplog.text
    with pytest.raises((AssertionError, RuntimeError)) if is_warned else contextlib.nullcontext():
        assert_close(loaded_by_transformers(kind, tmp_path / "out")(ids, use_cache=False).logits, logits, 1e-5)
    assert_close(moe_jax.load(tmp_path / "out")(ids.numpy()), logits, 1e-5)


@pytest.mark.parametrize("quantize", ["int4", "fp8"])
def test_transformers_refuses_gpt_osss_packed_experts_and_does_not_make_them_up(torch, tmp_path, caplog, quantize):
    packable_model(torch, "gpt_oss").save_pretrained(tmp_path / "source")
    moe_jax.train.export(moe_jax.load(tmp_path / "source", quantize=quantize), tmp_path / "out", packed=True)
    assert "transformers cannot read packed experts in fused tensors" in caplog.text
    with pytest.raises(RuntimeError, match="mismatch"):
        loaded_by_transformers("gpt_oss", tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "deepseek_v3_fp8"])
def test_transformers_reads_a_quantised_checkpoint_that_was_exported_packed(torch, tmp_path, name):
    moe_jax.train.export(moe_jax.load(FIXTURES / name, dtype="float32"), tmp_path / "out", packed=True)
    wanted = expected(name)
    theirs = loaded_by_transformers(name, tmp_path / "out")
    assert_close(theirs(torch.tensor(wanted["input_ids"]), use_cache=False).logits, wanted["logits"], 1e-4)


# compressed-tensors no longer reads reordered groups.
@pytest.mark.parametrize(
    "case", [case for case in quantised_files.CASES if case[:3] == "ct-" and "reordered" not in case]
)
def test_compressed_tensors_decodes_the_test_files_and_our_export_of_them_to_the_same_values(torch, tmp_path, case):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_targets
    from safetensors.torch import load_file

    moe_jax.train.export(
        moe_jax.load(quantised_files.write_packed(tmp_path / "in", case)), tmp_path / "out", packed=True
    )
    for folder in (tmp_path / "in", tmp_path / "out"):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        if settings["quant_method"] == "fp8":
            continue
        config = QuantizationConfig.model_validate(settings)
        schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
        tensors = {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
        for module, (parts, values) in quantised_files.modules_of(case).items():
            if len(parts) > 1:
                scheme = schemes[match_targets(module, torch.nn.Linear(1, 1), schemes)[0]]
                own = {
                    name.removeprefix(module + "."): x for name, x in tensors.items() if name.startswith(module + ".")
                }
                if own["weight_scale"].dtype == torch.bfloat16:  # It multiplies in the scales' type.
                    own["weight_scale"] = own["weight_scale"].float()
                weight = BaseCompressor.get_value_from_registry(scheme.format or config.format).decompress(own, scheme)
                assert_close(weight["weight"].float(), values, 8e-3 if case == "ct-nvfp4" else 1e-6)  # In bfloat16.


@pytest.mark.parametrize("case", [case for case in quantised_files.CASES if case.startswith("fp8-")])
def test_transformers_has_our_logits_for_each_kind_of_fp8_checkpoint(torch, tmp_path, case):
    folder, ids = quantised_files.write_packed(tmp_path, case), torch.randint(37, (2, 8))
    assert_close(moe_jax.load(folder)(ids.numpy()), loaded_by_transformers("qwen3_moe", folder)(ids).logits, 1e-4)


@pytest.mark.parametrize("case", quantised_files.CASES)
def test_transformers_reads_an_export_of_any_format_unless_the_export_says_that_it_cannot(
    torch, tmp_path, caplog, case
):
    ours, ids = moe_jax.load(quantised_files.write_packed(tmp_path / "in", case)), torch.randint(37, (2, 8))
    moe_jax.train.export(ours, tmp_path / "out", packed=True)
    is_warned = "transformers cannot read" in caplog.text
    wanted = loaded_by_transformers("qwen3_moe", quantised_files.write_expanded(tmp_path / "plain", case))(ids).logits
    with pytest.raises((AssertionError, RuntimeError, ValueError)) if is_warned else contextlib.nullcontext():
        assert_close(loaded_by_transformers("qwen3_moe", tmp_path / "out")(ids).logits, wanted, 1e-4)
