"""The expert cache's parts: its choice of what to evict, and its files. Nothing here compiles a step."""

import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.load import Loader
from moe_jax.checkpoint.offloading import DiskLoader
from moe_jax.engine.setup import prepare
from moe_jax.moe.experts import projections
from moe_jax.moe.offload import disk
from moe_jax.moe.offload.directory import Directory
from moe_jax.moe.weights import values_of
from tests import gguf_files, quantised_files
from tests.helpers import FIXTURES, GRANITE, copy_checkpoint, extra


def test_eviction_keeps_what_is_used_through_a_cycle_a_prompt_and_a_change_of_topic():
    layers, experts, slots = 4, 8, 6

    @jax.jit
    def step(directory, counts, tokens):
        def bring(expert, directory):
            is_missing = (counts[expert] > 0) & (directory.slots[expert] < 0)
            admitted = directory.admit(expert, np.ones(layers, bool), slots, np.arange(experts) == expert)
            return jax.tree.map(lambda new, old: jax.numpy.where(is_missing, new, old), admitted, directory)

        def layer(_, directory):
            return jax.lax.fori_loop(0, experts, bring, directory.after_lookup(counts, tokens)).at_next_layer()

        return jax.lax.fori_loop(0, layers, layer, directory)

    def hits(counts, tokens=1.0, times=1):
        nonlocal directory
        for _ in range(times):
            before, directory = directory, step(directory, np.array(counts), tokens)
            assert sorted(slot for slot in np.ravel(directory.slot_of) if slot >= 0) == list(range(slots))
        return np.sum(np.asarray(directory.lookups) - before.lookups, 0)[0]

    directory, first, last = Directory.empty(layers, experts), [1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1, 1]
    # A token needs 8 experts, so evicting the least recently used would never hit.
    assert hits(first, times=3) >= 4
    hits([30, 30, 2, 2, 2, 2, 2, 2], 36.0)
    assert hits(first) >= 4
    assert hits(last) <= 1
    assert hits(last, times=40) >= 4


def open_experts(source, **options):
    """The files of a model's experts, as an engine opens them."""
    setup = prepare(source, {"expert_cache": {"size": "1MB"}} | options)
    offloading = setup._offloading(Loader(setup.source, setup.runtime, setup.loading), setup.config)
    offloading.read()
    return offloading.plan.files


def take(files, number):
    files.readers[0].prepare([number], [number + 1] * (number < 2))
    return copies_of(files.readers[0], [number])[number]


def copies_of(reader, numbers):
    taken = {}
    reader.take(numbers, lambda number, arrays: taken.update({number: [array.copy() for array in arrays]}))
    return taken


def check_all(source, **options):
    """Every expert that is read has the values that `load` gives it."""
    model, files = moe_jax.load(source, **options), open_experts(source, **options)
    stacks = [
        jax.tree.leaves(jax.device_get(values_of(projections(model.layers[i].moe.experts))))
        for i in model.moe_layer_ids
    ]
    count = model.config.moe.num_experts
    for number in range(len(stacks) * count):
        for array, stack in zip(take(files, number), stacks[number // count], strict=True):
            assert array.astype(stack.dtype).tobytes() == stack[number % count].tobytes()
    files.check()
    files.close()


@pytest.fixture
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/experts/*/layer-*"))


@pytest.mark.parametrize(
    ("name", "options", "is_copied"),
    [
        ("granite", {"dtype": "float32"}, False),
        ("gpt_oss_mxfp4", {}, False),
        ("deepseek_v3_fp8", {}, False),
        ("gpt_oss", {}, True),  # Its matrices are transposed.
        extra("kimi_k25_int4", {}, False),
        extra("granite", {"quantize": "int4"}, True),
    ],
)
def test_experts_are_read_where_they_lie_if_they_can_be(name, options, is_copied, copies):
    check_all(FIXTURES / name, **options)
    assert bool(copies()) == is_copied


@pytest.mark.parametrize("case", [case if case == "gptq-reordered" else extra(case) for case in quantised_files.CASES])
def test_every_format_is_read_as_load_reads_it(case, tmp_path):
    check_all(quantised_files.write_packed(tmp_path, case))


def test_so_is_a_file_system_with_no_direct_io(monkeypatch):
    monkeypatch.delattr(os, "O_DIRECT")
    check_all(GRANITE, num_layers=1)


def overwrite(path):
    """In place, with the same size and the same time of modification."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\1" * 100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    shutil.copy2(path, path.with_name("new")).replace(path)


@pytest.mark.parametrize("harm", [overwrite, replace, lambda path: os.truncate(path, 0), os.remove])
def test_any_harm_to_a_file_is_found(harm, tmp_path):
    files = open_experts(copy_checkpoint(GRANITE, tmp_path), num_layers=1)
    harm(tmp_path / "model.safetensors")
    with files.noting_faults():
        take(files, 0)
    with pytest.raises(MoEJaxError, match=r"model\.safetensors was (changed|removed) while the model was running"):
        files.check()
    files.close()


def test_a_code_for_nan_is_found_when_its_expert_is_read(tmp_path):
    tensors = dict(quantised_files.tensors_of("ct-mxfp4"))
    name = next(name for name in tensors if ".experts.1." in name and name.endswith("scale"))
    tensors[name] = np.full_like(tensors[name], 255)
    files = open_experts(quantised_files.write(tmp_path, tensors, quantised_files.CASES["ct-mxfp4"].settings))
    take(files, 0)  # It guesses the next, which is no fault until it is used.
    files.check()
    with files.noting_faults():
        take(files, 1)
    with pytest.raises(MoEJaxError, match="holds mxfp4's code for NaN"):
        files.check()
    files.close()


def test_wrong_guesses_are_counted_and_give_their_buffers_back(monkeypatch):
    monkeypatch.setattr(disk, "STAGING_BYTES", 1)
    files = open_experts(GRANITE)
    (reader,), wanted = files.readers, [take(files, number)[0] for number in range(8)]
    reader.take_wasted_bytes()
    for _ in range(5):
        reader.prepare([], [10])
        reader._reads[10].arrays.result()
        reader.prepare(list(range(8)), [11])
        taken = copies_of(reader, [0, 1, 2]) | copies_of(reader, [3, 4, 5, 6, 7])
        np.testing.assert_array_equal([taken[number][0] for number in range(8)], wanted)
    assert 5 * 12_288 <= reader.take_wasted_bytes() <= 9 * (12_288 + 2 * 8192)
    files.close()


def test_a_gguf_is_converted_once_and_again_when_it_or_its_copy_changes(tmp_path, copies, monkeypatch):
    path, converted, convert = gguf_files.converted("granite", tmp_path), [], DiskLoader._convert
    monkeypatch.setattr(DiskLoader, "_convert", lambda own, layer: (converted.append(layer), convert(own, layer)))
    with ThreadPoolExecutor(2) as threads:
        for files in threads.map(open_experts, [path] * 2):
            files.close()
    layers = list(range(len(first := copies())))
    assert converted == layers != []

    running = open_experts(path)
    with open(first[0], "r+b") as file:
        file.write(b"\1" * 100)
    with pytest.raises(MoEJaxError, match=r"layer-0-\w+\.bin was changed"):
        running.check()
    running.close()
    check_all(path)
    assert converted == [*layers, 0]

    running = open_experts(path)
    overwrite(path)
    with pytest.raises(MoEJaxError, match=r"granite\.gguf was changed"):
        running.check()
    running.close()
    (mine := first[0].with_name("layer-0-notes")).touch()
    check_all(path)
    assert converted == [*layers, 0, *layers]
    assert len(copies()) == len(layers) + 1
    assert mine.exists()


def test_a_full_disk_is_refused_first_and_leaves_no_part_of_a_copy(copies, monkeypatch, full_disk):
    with full_disk(5000), pytest.raises(MoEJaxError, match="Cannot write .*: File too large"):
        open_experts(FIXTURES / "gpt_oss")
    assert not copies()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
    monkeypatch.setattr(Loader, "read", None)
    with pytest.raises(MoEJaxError, match="need a converted copy .* give expert_cache a path on another disk"):
        open_experts(FIXTURES / "gpt_oss")
