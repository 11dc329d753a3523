"""Finding a GGUF's files, the folder that stands for them, and refusing bad ones."""

import os
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.reading.gguf import header, names
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.reading.tensors import fingerprint, open_tensors
from tests.gguf_configs import CONFIGS
from tests.gguf_files import Type, changed, converted, read
from tests.helpers import GRANITE


def floats(*shape):
    return np.ones(shape, np.float32), Type.F32


def test_a_split_file_is_the_same_model_by_any_of_its_names(tmp_path):
    wanted = fingerprint(open_source(whole := converted("mixtral", tmp_path / "whole")))
    changed("mixtral", tmp_path / "split" / "model-F32.gguf", split_max_tensors=12, small_first_shard=True)
    first, second, third = sorted((tmp_path / "split").glob("*.gguf"))
    blob = shutil.copy(whole, tmp_path / "sha256-0123")
    for name in (first, third, tmp_path / "split", f"{tmp_path}:f32", blob):
        assert fingerprint(open_source(name)) == wanted

    with pytest.raises(MoEJaxError, match="part 1 of 3, so its name must end in -00001-of-00003.gguf"):
        open_source(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(MoEJaxError, match="00002-of-00003.gguf: This is part 3 of 3"):
        open_source(first)
    second.unlink()
    with pytest.raises(MoEJaxError, match="00002-of-00003.gguf is missing"):
        open_source(first)


LISTING = ["M-7B-BF16.gguf", "M-7B-F16.gguf", "M-7B-IQ1_S.gguf", "M-7B-UD-IQ1_S.gguf", "M-7B-Q4_K_M.gguf", "README.md"]
LISTING += ["mmproj-F16.gguf", "imatrix_unsloth.gguf", "M-7B.imatrix.gguf", "mtp-M-7B-Q8_0.gguf", "ple-M-7B-Q8_0.gguf"]
LISTING += [f"Q8_0/M-7B-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]


def test_a_quantisations_name_finds_its_file():
    found = {"f16": 1, "IQ1_S": 2, "UD-IQ1_S": 3, "M-7B-Q4_K_M.gguf": 4, "Q8_0": 11}
    assert {name: LISTING.index(names.choose(LISTING, name, "here")) for name in found} == found
    for name, problem in {None: "several GGUF models", "Q4_K": "no GGUF model named 'Q4_K'"}.items():
        with pytest.raises(MoEJaxError, match=f"here has {problem}.*: BF16, F16, IQ1_S, Q4_K_M, UD-IQ1_S, Q8_0.$"):
            names.choose(LISTING, name, "here")


def test_safetensors_come_before_a_gguf_beside_them_unless_it_is_named(tmp_path):
    converted("mixtral", shutil.copytree(GRANITE, tmp_path / "both"))
    assert open_source(tmp_path / "both").fields["model_type"] == "granitemoe"
    assert open_source(f"{tmp_path}/both:mixtral").fields["model_type"] == "mixtral"
    (tmp_path / "both" / "model.safetensors").unlink()
    assert open_source(tmp_path / "both").fields["model_type"] == "mixtral"


def test_a_header_is_parsed_once_and_again_if_the_file_is_replaced(tmp_path, monkeypatch):
    path = changed("llama", tmp_path / "model.gguf", {"llama.context_length": 100})
    with ThreadPoolExecutor(4) as pool:
        [folder] = {source.folder for source in pool.map(open_source, [path] * 4)}
    with monkeypatch.context() as patch:
        patch.delattr(header, "_Reader")
        source = open_source(path)
    (folder / "config.json").write_text("{")
    assert open_source(path).config.max_positions == source.config.max_positions == 100
    assert sorted(one.name for one in tmp_path.iterdir()) == ["model.gguf", "original"]

    before = path.stat()
    changed("llama", path, {"llama.context_length": 200})
    os.utime(path, ns=(0, before.st_mtime_ns + 10**9))
    with pytest.raises(MoEJaxError, match="model.gguf has changed"):
        open_tensors(source)
    os.utime(path, ns=(0, before.st_mtime_ns))
    assert open_source(path).config.max_positions == 200


def test_a_cache_that_cannot_be_written_does_not_stop_a_load(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_CACHE", str(path := converted("llama", tmp_path)))
    assert "model.norm.weight" in open_tensors(open_source(path))


@pytest.mark.slow
def test_gguf_is_imported_only_for_a_gguf():
    code = f"import sys, moe_jax; moe_jax.load({str(GRANITE)!r}); assert 'gguf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def at(data, name, skip, layout, value):
    """The file with a number replaced, `skip` bytes after a name in its header."""
    start = data.index(name) + len(name) + skip
    return data[:start] + struct.pack(layout, value) + data[start + struct.calcsize(layout) :]


NORM = b"output_norm.weight"
DAMAGE = {
    "is empty": lambda data: b"",
    "not a GGUF file": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "header passes the end": lambda data: data[:2000],
    "cut off .* before tensor": lambda data: data[:-100],
    "cut off or damaged": lambda data: data[:-1],
    "version 1": lambda data: at(data, b"GGUF", 0, "<I", 1),
    "big-endian": lambda data: at(data, b"GGUF", 0, ">I", 3),
    "tensors, and the limit": lambda data: at(data, b"GGUF", 4, "<Q", 2**63),
    "metadata keys, and the limit": lambda data: at(data, b"GGUF", 12, "<Q", 2**40),
    "passes the end": lambda data: at(data, b"general.name", 4, "<Q", 2**64 - 1),
    "values up to tokenizer.ggml.token_type": lambda data: at(data, b"ggml.token_type", 8, "<Q", 2**60),
    "ggml.tokens has the unknown type 9": lambda data: at(data, b"ggml.tokens", 4, "<I", 9),
    "dimensions for tensor output_norm": lambda data: at(data, NORM, 0, "<I", 2**31),
    "cut off .* output_norm.weight ends|overlap": lambda data: at(data, NORM, 4, "<Q", 2**62),
    "output_norm.weight has type number 200": lambda data: at(data, NORM, 12, "<I", 200),
    "output_norm.weight has type F8_E4M3": lambda data: at(data, NORM, 12, "<I", 43),
    "output_norm.weight has shape .* in I32": lambda data: at(data, NORM, 12, "<I", Type.I32),
    "output_norm.weight has type Q8_K": lambda data: at(data, NORM, 12, "<I", Type.Q8_K),
    "whole blocks of Q4_K": lambda data: at(data, NORM, 12, "<I", Type.Q4_K),
    "overlap": lambda data: at(data, NORM, 16, "<Q", 0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_by_name(message, tmp_path):
    path = converted("granite", tmp_path)
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    with pytest.raises(MoEJaxError, match=f"granite.gguf.*({message})"):
        moe_jax.load(path)


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("llama", {"general.architecture": "gemma3"}, {}, "Unknown GGUF architecture 'gemma3'.* qwen3moe"),
        ("llama", {"general.architecture": "clip"}, {}, "a vision tower"),
        ("llama", {"general.type": "adapter"}, {}, "a LoRA adapter"),
        ("llama", {"general.type": "imatrix"}, {}, "an importance matrix"),
        ("llama", {"llama.block_count": 2**30}, {}, "llama.block_count"),
        ("llama", {"llama.block_count": 3}, {}, "3 layers, but there are tensors for 2"),
        ("llama", {"llama.embedding_length": 2**30}, {}, "token_embd.weight"),
        ("llama", {"llama.context_length": None}, {}, "'llama.context_length' is missing"),
        ("llama", {"llama.attention.head_count": 4}, {}, "blk.0.attn_q.weight has shape"),
        ("llama", {"llama.rope.dimension_count": 4}, {}, "llama.rope.dimension_count = 4"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, {}, "RoPE scaling 'longrope'"),
        ("llama", {"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ("llama", {}, {"rope_freqs.weight": (np.float32([1, 3, 2, 8]), Type.F32)}, "Llama 3's scaling"),
        ("llama", {}, {"blk.0.attn_sub_norm.weight": floats(32)}, "blk.0.attn_sub_norm.weight is no part"),
        ("llama", {}, {"blk.0.attn_sinks.weight": floats(8)}, "blk.0.attn_sinks.weight is no part"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "no tensor model.layers.1.mlp.up_proj.weight"),
        ("llama", {}, {"blk.1.ffn_up.weight": floats(4, 32)}, "layers.1.mlp.up_proj.weight has shape"),
        ("mixtral", {"llama.expert_count": 5}, {}, "blk.0.ffn_down_exps.weight has shape"),
        ("granite", {}, {"blk.0.ffn_up_exps.weight": None}, "blk.0.ffn_gate_exps.weight needs its other half"),
        ("granite", {"tokenizer.ggml.pre": "chameleon"}, {}, "Unknown pre-tokenizer 'chameleon'"),
        ("granite", {"tokenizer.ggml.pre": None}, {}, "does not name its pre-tokenizer"),
        ("granite", {"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model 't5'"),
        ("granite", {"tokenizer.ggml.eos_token_id": 259}, {}, "tokenizer.ggml.eos_token_id"),
        ("granite", {"tokenizer.ggml.token_type": [1]}, {}, "one for each token"),
        ("granite", {"tokenizer.ggml.merges": ["a b"]}, {}, "merge of 'a' and 'b'"),
        ("deepseek_v3", {"deepseek2.expert_group_count": None}, {}, "how its experts are grouped"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "scoring_func = 'softmax'"),
        ("glm_5", {"glm-dsa.attention.indexer.types": None, "glm-dsa.context_length": 2**20}, {}, "share an indexer"),
        ("qwen4", {}, {"per_layer_token_embd.weight": None}, "n-gram table, per_layer_token_embd.weight, is missing"),
        ("qwen4", {}, {"per_layer_token_embd.weight": floats(400, 32)}, "400 rows, but"),
        ("qwen4", {"qwen4exp.ple.layers": [0, 1]}, {}, "2 layers have n-gram tables"),
        ("qwen4", {"qwen4exp.ple.head_offsets": [0, 1, 2, 500]}, {}, "do not fit a table of 512 rows"),
        ("qwen4", {"qwen4exp.attention.compress_ratios": [0, 0, 0]}, {}, "one size for the indexer's pools"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, {}, "Gemma 4's small models"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2, 4, 1]}, {}, "head_count_kv differs from layer to layer"),
        ("gemma4", {}, {"rope_freqs.weight": (np.full(8, 2, np.float32), Type.F32)}, "which of a head's lanes"),
        ("deepseek_v4", {"deepseek4.swiglu_clamp_shexp": [9.0] * 3}, {}, "a limit of their own"),
        ("deepseek_v4", {}, {"blk.0.ffn_gate_tid2eid.weight": floats(280, 2)}, "tid2eid.weight has shape .* in F32"),
        ("glm5_next", {"glm5-next.kda.gate_lower_bound": None}, {}, "bound on its decays"),
        ("kimi_linear", {"kimi-linear.expert_group_used_count": 2}, {}, "how its experts are grouped"),
        ("nemotron_h_moe", {"nemotron_h_moe.expert_used_count": [1, 2, 0]}, {}, "differs from layer to layer"),
    ],
)
def test_an_inconsistent_or_unknown_file_is_refused(name, metadata, tensors, message, tmp_path):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(changed(name, tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "name", ["granite", "glm_5", "qwen3_5", "qwen3_next", "gpt_oss", "llama", "glm4_moe", *CONFIGS]
)
def test_no_odd_metadata_or_tensor_raises_another_error(name, tmp_path):
    metadata, tensors = read(converted(name, tmp_path))
    changes = [({key: odd}, {}) for key in list(metadata)[1:] for odd in (None, 0, 3, 2**31 - 1, "x", [1, 2], -0.5)]
    odd_tensors = (None, floats(3), floats(8, 3), floats(2, 2, 2, 2))
    changes += [({}, {key: odd}) for key in tensors if not key.startswith("blk.2") for odd in odd_tensors]
    refused = 0
    for change in changes:
        try:
            open_tensors(open_source(changed(name, tmp_path / "model.gguf", *change)))
        except MoEJaxError:
            refused += 1
    assert refused > len(changes) // 4


def test_a_pipe_or_a_missing_file_is_refused(tmp_path):
    with pytest.raises(MoEJaxError, match="model.gguf does not exist"):
        moe_jax.load("models/model.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(MoEJaxError, match="not a folder or a pipe"):
        moe_jax.load(tmp_path / "pipe.gguf")
