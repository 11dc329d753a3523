"""GGUF files for tests: those that llama.cpp's converter wrote, changed copies, and random blocks of each type."""

import functools
import tarfile

import gguf
import numpy as np

from tests.helpers import FIXTURES

Type = gguf.GGMLQuantizationType
# Where each type's float16 scales are in a block. IQ1_M's is in the top four bits of its last four words.
SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,), "IQ1_M": ()}
SCALES_AT |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


@functools.cache
def _converted():
    with tarfile.open(FIXTURES / "gguf.tar.xz") as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def converted(name, folder):
    """Write the converter's file for one of `gguf_sources.CASES`."""
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{name}.gguf").write_bytes(_converted()[path.name])
    return path


def read(path):
    """A file's metadata, and each tensor's array and type."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write(path, metadata, tensors, **options):
    """Write what `read` gives, without the entries that are None. `options` are the writer's, as for splitting."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            wide = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") and isinstance(value, list) else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), wide)
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor[0]), raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def changed(name, path, metadata=None, tensors=None, **options):
    """The converter's file, with some metadata and tensors replaced."""
    own_metadata, own_tensors = read(converted(name, path.parent / "original" / "unchanged"))
    return write(path, own_metadata | (metadata or {}), own_tensors | (tensors or {}), **options)


def random_blocks(kind, shape, seed=0, scale=None):
    """A tensor of random bytes but for its scales, which are near `scale`. By default its weights are about 0.05."""
    rng, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    if scale is None:
        scale = 0.05 / decoded(random_blocks(kind, (8, 256), scale=2**-6)).std() * 2**-6
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)

    def scales(count=1):
        return scale * rng.uniform(0.5, 1, (len(blocks), count))

    if kind == "MXFP4":
        blocks[:, :1] = np.log2(scales()) + 128
    elif kind == "NVFP4":
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(scales(4))
    elif kind == "IQ1_M":
        words, bits = blocks[:, -8:].view(np.uint16), scales().astype(np.float16).view(np.uint16)
        words[:] = words & 0xFFF | (bits >> np.array([0, 4, 8, 12], np.uint16) & 15) << 12
    else:
        for start in SCALES_AT.get(kind, (0,)):
            blocks[:, start : start + 2] = (scales() * rng.choice([-1, 1], (len(blocks), 1))).astype("f2").view("u1")
    return blocks.reshape(*shape[:-1], -1), Type[kind]


def decoded(tensor):
    return gguf.dequantize(*tensor)


def as_floats(tensors):
    """The same tensors in float32, by the package's decoder."""
    return {name: tensor if tensor[1] == Type.I32 else (decoded(tensor), Type.F32) for name, tensor in tensors.items()}
