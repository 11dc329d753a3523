"""A GGUF file with Qwen3-30B-A3B's shape and Q4_K_M's types, whose random weights route as Granite's do.

    python benchmarks/random_gguf.py FILE [--layers 48]

With plainly random weights, the hidden state drifts to one direction and greedy decoding loops, so that any cache of
experts looks perfect. Here the layers' weights are random bytes, but the embedding, the head and the routers are built:

- The head's best token is always the id after the last, so every engine decodes the same ids, and none of them twice.
- Ids in that order stand for a text. Their embeddings have a constant part, which skews the routing, and two parts that
  change gradually, which make neighbours share experts.
- The layers add little to those parts, so nothing drifts. A last part starts small enough for them to change it, and
  the routers magnify it, so one layer's input is only a fair guide to the next layer's choice.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 2048, 32, 4, 128, 151_936
LAYERS, EXPERTS, TOP_K, EXPERT_WIDTH = 48, 128, 8, 768
PERIOD = 8192  # After this many ids the embeddings repeat.


class Routing(NamedTuple):
    """Figures that do not depend on the number of experts. The last three are 0 by chance, and at most 1."""

    busiest_quarter: float  # The share of the choices that goes to a layer's most used quarter of experts.
    busiest_half: float
    reuse_after_1: float  # How many of a token's experts the next token uses too.
    reuse_after_16: float
    guessed: float  # How many of a layer's experts its router finds from the previous router's input.


# The first four are means over 8,192 tokens each of English, Python and Japanese, and the last is from 400 of English.
GRANITE = Routing(0.52, 0.80, 0.09, 0.03, 0.83)

# The hidden state's parts, and the share of the variance of a router's logits that each gives. The shares, the parts'
# correlations from one id to the next, and GROWTH were fitted to GRANITE.
CONSTANT, FAST, SLOW, OWN, WORKING = slice(0, 32), slice(32, 96), slice(96, 160), slice(160, 1024), slice(1024, HIDDEN)
SHARES = [(CONSTANT, 0.10), (FAST, 0.18), (SLOW, 0.15), (WORKING, 0.57)]
CORRELATIONS = [(FAST, 0.5), (SLOW, 0.98)]
GROWTH = 0.055  # What each layer adds to the working part's variance.
EMBEDDING_SIZE, FIRST_WORKING_SIZE = 256.0, 0.5  # Standard deviations, as are all sizes here.


def describe(routers: list[np.ndarray], inputs: list[np.ndarray], choices: np.ndarray) -> Routing:
    """From each layer's router, its `[tokens, hidden]` inputs, and the `[layers, tokens, top_k]` choices."""
    top_k = choices.shape[-1]

    def mask_of(ids: np.ndarray) -> np.ndarray:
        return (ids[..., None] == np.arange(len(routers[0]))).any(-2)

    used = mask_of(choices)
    loads = np.sort(used.mean(1))[:, ::-1]
    chance = (loads**2).sum(1).mean() / top_k

    def beyond_chance(first: np.ndarray, second: np.ndarray) -> float:
        return ((first & second).sum(-1).mean() / top_k - chance) / (1 - chance)

    guesses = [np.argsort(-before @ router.T)[:, :top_k] for before, router in zip(inputs, routers[1:], strict=False)]
    return Routing(
        *(loads[:, : loads.shape[1] // part].sum(1).mean() / top_k for part in (4, 2)),
        *(beyond_chance(used[:, lag:], used[:, :-lag]) for lag in (1, 16)),
        beyond_chance(mask_of(np.array(guesses)), used[1:]),
    )


def random_blocks(rng: np.random.Generator, kind: Type, shape: tuple[int, ...], size: float) -> np.ndarray:
    """Q4_K or Q6_K weights of this standard deviation: random codes under equal scales."""
    byte_shape, block_bytes = gguf.quant_shape_to_byte_shape(shape, kind), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.bit_generator.random_raw(np.prod(byte_shape) // 8).view(np.uint8).reshape(-1, block_bytes)
    step = size / 8 / ((16 if kind == Type.Q4_K else 64) / 12**0.5)  # Each group's own scale is 8.
    if kind == Type.Q4_K:
        blocks[:, :16] = [*np.float16([step, 7.5 * step]).view(np.uint8), *[0x08] * 8, *[0x88] * 4]
    else:
        blocks[:, -18:] = [*[8] * 16, *np.float16([step]).view(np.uint8)]
    return blocks.reshape(byte_shape)


def embedding(rng: np.random.Generator, head: np.ndarray) -> np.ndarray:
    rows = rng.standard_normal((PERIOD, HIDDEN), np.float32)
    rows[:, CONSTANT] = 1
    for part, correlation in CORRELATIONS:
        for i in range(1, PERIOD):
            rows[i, part] = correlation * rows[i - 1, part] + (1 - correlation**2) ** 0.5 * rows[i, part]
    next_rows = np.roll(gguf.dequantize(head[:PERIOD], Type.Q6_K)[:, OWN], -1, 0)
    rows[:, OWN] = next_rows / next_rows.std()
    rows[:, : WORKING.start] *= EMBEDDING_SIZE
    rows[:, WORKING] *= FIRST_WORKING_SIZE
    packed = gguf.quantize(rows, Type.Q4_0)  # As large as Q4_K, which the gguf package cannot write.
    return np.resize(packed, (VOCABULARY, packed.shape[1]))


def router(rng: np.random.Generator, working_size: float) -> np.ndarray:
    """Its logits have a size of a half, so the chosen experts weigh about the same."""
    weights = np.zeros((EXPERTS, HIDDEN), np.float32)
    for part, share in SHARES:
        rows = rng.standard_normal((EXPERTS, part.stop - part.start))
        input_size = 2**0.5 * (working_size / EMBEDDING_SIZE if part == WORKING else 1)  # After the norm.
        weights[:, part] = 0.5 * share**0.5 / input_size * rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return weights


def layer_tensors(rng: np.random.Generator, layer: int) -> dict[str, np.ndarray | tuple[Type, tuple[int, ...], float]]:
    """Float tensors, and the arguments of `random_blocks` for the rest."""
    # llama-quantize's choice of the layers whose values and down projections get more bits.
    wider = Type.Q6_K if not LAYERS // 8 <= layer < 7 * LAYERS // 8 or (layer - LAYERS // 8) % 3 == 2 else Type.Q4_K
    working_size = FIRST_WORKING_SIZE * (1 + GROWTH) ** (layer / 2)
    added, unit = working_size * GROWTH**0.5, HIDDEN**-0.5
    down_gain = 0.6 * (EXPERT_WIDTH / TOP_K) ** 0.5  # SwiGLU of unit inputs has a size of 0.6.
    norms = {"attn_norm": HIDDEN, "attn_q_norm": HEAD_SIZE, "attn_k_norm": HEAD_SIZE, "ffn_norm": HIDDEN}
    return {name: np.ones(width, np.float32) for name, width in norms.items()} | {
        "attn_q": (Type.Q4_K, (HEADS * HEAD_SIZE, HIDDEN), unit),
        "attn_k": (Type.Q4_K, (KV_HEADS * HEAD_SIZE, HIDDEN), unit),
        "attn_v": (wider, (KV_HEADS * HEAD_SIZE, HIDDEN), unit),
        "attn_output": (Type.Q4_K, (HIDDEN, HEADS * HEAD_SIZE), 0.2 * added / (HEADS * HEAD_SIZE) ** 0.5),
        "ffn_gate_inp": router(rng, working_size),
        "ffn_down_exps": (wider, (EXPERTS, HIDDEN, EXPERT_WIDTH), added / down_gain),
        "ffn_gate_exps": (Type.Q4_K, (EXPERTS, EXPERT_WIDTH, HIDDEN), unit),
        "ffn_up_exps": (Type.Q4_K, (EXPERTS, EXPERT_WIDTH, HIDDEN), unit),
    }


def write(file: Path, layers: int = LAYERS) -> None:
    """It has no tokenizer, so it takes ids. One tensor of experts is in memory at a time."""
    rng, draft = np.random.Generator(np.random.SFC64(0)), file.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(40_960)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(6144)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP_K)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")

    head = random_blocks(rng, Type.Q6_K, (VOCABULARY, HIDDEN), HIDDEN**-0.5)
    tensors = {"output": head, "output_norm": np.ones(HIDDEN, np.float32), "token_embd": embedding(rng, head)}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in layer_tensors(rng, layer).items()}
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            kind, shape, dtype = tensor[0], gguf.quant_shape_to_byte_shape(tensor[1], tensor[0]), np.dtype(np.uint8)
        else:
            kind, shape, dtype = {"output": Type.Q6_K, "token_embd": Type.Q4_0}.get(name), tensor.shape, tensor.dtype
        writer.add_tensor_info(f"{name}.weight", shape, dtype, int(np.prod(shape)) * dtype.itemsize, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(random_blocks(rng, *tensor) if isinstance(tensor, tuple) else tensor)
    writer.close()
    draft.replace(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, default=LAYERS)
    write(**vars(parser.parse_args()))
