"""The maths in float64 NumPy, one token at a time. Nothing here comes from the package."""

import math

import ml_dtypes
import numpy as np

IQ4 = np.float64([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])  # ggml's kvalues_iq4nl.
FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()  # The value of each code.


def softmax(x):
    shifted = np.exp(x - x.max())
    return shifted / shifted.sum()


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def best(values, count):
    return np.argsort(-values, kind="stable")[:count]


def route_token(config, logits, bias=None, ids=None):
    scores = softmax(logits) if config.scoring == "softmax" else sigmoid(logits)
    if ids is None:
        groups = (scores if bias is None else scores + bias).reshape(config.num_groups, -1)
        kept = best(np.sort(groups, 1)[:, -2:].sum(1), config.top_k_groups)
        keys = np.full_like(groups, -np.inf)
        keys[kept] = groups[kept]
        ids = best(keys.ravel(), config.top_k)
    weights = np.where(ids >= 0, scores[ids], 0)
    if config.renormalize:
        weights = weights / (weights.sum() + 1e-20)
    return ids, weights * config.routed_scaling_factor


def route(config, logits, bias=None):
    ids, weights = zip(*(route_token(config, row, bias) for row in np.float64(logits)), strict=True)
    return np.array(ids), np.array(weights)


def activate(name, gate, up):
    if name == "clamped_swiglu":
        gate = np.minimum(gate, 7)
        return (np.clip(up, -7, 7) + 1) * gate * sigmoid(1.702 * gate)
    if name == "gelu_tanh":
        return up * gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
    return gate * sigmoid(gate) * up


def moe(config, w, x, mask=None, routes=None):
    """`w` maps paths such as "experts.gate" to arrays. Returns the output and the ids."""

    def mlp(owner, index, token):
        def linear(name, value):
            bias = w.get(f"{owner}.{name}_bias")
            return w[f"{owner}.{name}"][index] @ value + (0 if bias is None else bias[index])

        return linear("down", activate(config.activation, linear("gate", token), linear("up", token)))

    y, chosen = np.zeros(x.shape), np.full((len(x), config.top_k), -1)
    for t in range(len(x)) if mask is None else np.flatnonzero(mask):
        logits = w["router.weight"] @ x[t] + w.get("router.bias", 0)
        ids, weights = route_token(
            config, logits, w.get("router.selection_bias"), None if routes is None else routes[t]
        )
        chosen[t] = ids
        y[t] = sum(weight * mlp("experts", e, x[t]) for e, weight in zip(ids, weights, strict=True) if e >= 0)
        if config.shared_intermediate_size:
            y[t] += mlp("shared_experts", ..., x[t])
    return y, chosen


def attention(q, k, v, scale, window=None, sinks=None, worth=None, top_k=None):
    """Causal attention of the last `len(q)` positions. Arrays are [positions, heads, dim]; `worth` ranks the keys."""
    out = np.zeros((*q.shape[:2], v.shape[-1]))
    for i, head in np.ndindex(q.shape[:2]):
        seen, shared = np.arange(len(k) - len(q) + i + 1), head * k.shape[1] // q.shape[1]
        seen = seen[-window:] if window else best(worth[i, seen], top_k) if top_k else seen
        scores = np.append(k[seen, shared] @ q[i, head] * scale, -np.inf if sinks is None else sinks[head])
        out[i, head] = softmax(scores)[:-1] @ v[seen, shared]
    return out


def _fields(words, bits):
    each = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    return each.reshape(*each.shape[:-1], -1, bits) @ 2 ** np.arange(bits, dtype=np.uint8)


def unpack(packed):
    """The values of packed weights, by the formats' definitions."""
    bits = int(packed.format[-1])
    codes, scales = _fields(packed.words, 8 if bits == 8 else 4), np.asarray(packed.scales, np.float64)
    if bits in (5, 6):
        codes = codes + 16 * _fields(packed.high_words, bits - 4)

    def each(of_blocks):
        rows, columns = (np.arange(size) // side for size, side in zip(codes.shape[-2:], packed.block, strict=True))
        return np.asarray(of_blocks, np.float64)[..., rows[:, None], columns]

    if packed.format == "fp8":
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * each(scales)
    elif packed.format == "mxfp4":
        values = FP4[codes] * each(2 ** (scales - 127))
    elif packed.format == "nvfp4":
        overall = np.asarray(packed.overall_scale, np.float64)[..., :1, :1]
        values = FP4[codes] * each(np.asarray(packed.scales).view(ml_dtypes.float8_e4m3fn)) * overall
    elif packed.format == "iq4":
        values = IQ4[codes] * each(scales)
    elif packed.offsets is None:
        values = (codes - 2.0 ** (bits - 1)) * each(scales)
    elif packed.offsets.dtype == np.uint8:
        values = (codes - each(packed.offsets)) * each(scales)
    else:
        values = codes * each(scales) + each(packed.offsets)
    if packed.order is not None:
        np.put_along_axis(values, np.asarray(packed.order)[..., :1, :], values.copy(), -1)
    return values


def through_fp8(x):
    """Each row's blocks of 128, scaled so that their peak is 448, rounded to FP8, and scaled back."""
    x, out = np.float32(x), np.zeros(np.shape(x))
    for start in range(0, x.shape[-1], 128):
        block = x[..., start : start + 128]
        scale = np.maximum(np.abs(block).max(-1, keepdims=True), np.float32(1e-10)) * np.float32(1 / 448)
        out[..., start : start + 128] = np.float64((block / scale).astype(ml_dtypes.float8_e4m3fn)) * scale
    return out


def check_gradients(loss, values, gradients, tolerance=2e-4):
    """Compare each gradient with central differences of `loss(values)`, along random directions."""
    rng, step = np.random.default_rng(1009), 1e-7  # With a test's own seed, a direction would be one of its inputs.
    for name, gradient in gradients.items():
        gradient = np.asarray(gradient, np.float64)
        assert np.isfinite(gradient).all(), name
        for direction in rng.normal(size=(2, *gradient.shape)):
            ahead, behind = (loss(values | {name: values[name] + sign * step * direction}) for sign in (1, -1))
            error = abs((gradient * direction).sum() - (ahead - behind) / (2 * step))
            assert error <= tolerance * np.linalg.norm(gradient) + 1e-5, name


def next_token_probabilities(logits, params, prompt, sample, end_ids=()):
    """vLLM's rules, for the token after `prompt` and the `sample` so far."""
    logits = np.array(logits, np.float64)
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *sample}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token in set(sample):
        logits[token] -= params.presence_penalty + params.frequency_penalty * sample.count(token)
    if params.allowed_token_ids:
        logits[np.setdiff1d(range(len(logits)), params.allowed_token_ids)] = -np.inf
    if len(sample) < params.min_tokens:
        logits[[*end_ids, *params.stop_token_ids]] = -np.inf
    if params.temperature == 0:
        return np.float64(np.arange(len(logits)) == logits.argmax())
    probs = softmax(logits / params.temperature)
    probs[probs < params.min_p * probs.max()] = 0
    order = best(probs, len(probs))
    if params.top_k > 0:
        probs[order[params.top_k :]] = 0
    if params.top_p < 1:
        probs[order[np.cumsum(probs[order]) - probs[order] >= params.top_p * probs.sum()]] = 0
    return probs / probs.sum()
