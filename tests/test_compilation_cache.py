"""The engine borrows JAX's compilation cache, and the user's own settings for it stand."""

import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from moe_jax.engine.compilation_cache import keeping_all


@pytest.fixture(autouse=True)
def as_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path / "ours"))
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    jax.config.update("jax_enable_compilation_cache", True)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_one(name):
    def program(x):
        return x + 1

    program.__name__ = name
    jax.jit(program).lower(1).compile()


def kept_in(folder):
    return sorted(path.name.split("-")[0].removeprefix("jit_") for path in folder.rglob("*-cache"))


def test_only_what_is_compiled_in_the_block_is_kept_and_the_user_can_set_up_a_cache_later(tmp_path):
    settings, show = dict(jax.config.values), warnings.showwarning
    compile_one("before")
    with keeping_all:
        with keeping_all:
            compile_one("inner")
        compile_one("outer")
    assert (jax.config.values, warnings.showwarning) == (settings, show)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compile_one("after")
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "theirs"))
    compile_one("later")
    assert (kept_in(tmp_path / "ours"), kept_in(tmp_path / "theirs")) == (["inner", "outer"], ["later"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_enable_compilation_cache", False),
        ("jax_persistent_cache_min_compile_time_secs", 1000),
        ("jax_compilation_cache_dir", "theirs"),
    ],
)
def test_the_users_own_settings_stand(name, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jax.config.update(name, value)
    with keeping_all:
        assert getattr(jax.config, name) == value
        if value == "theirs":
            assert jax.config.jax_persistent_cache_min_compile_time_secs == 1
            assert jax.config.jax_compilation_cache_max_size == -1
        compile_one("quick")
    assert getattr(jax.config, name) == value
    assert not kept_in(tmp_path / "ours")


def test_a_torn_entry_is_replaced_with_no_warning(tmp_path, recwarn):
    with keeping_all:
        compile_one("torn")
        (entry,) = tmp_path.rglob("*-cache")
        entry.write_bytes(b"torn")
        compile_one("torn")
    assert entry.read_bytes() != b"torn"
    assert not recwarn


def test_a_folder_that_cannot_be_made_stops_nothing(tmp_path, recwarn):
    (tmp_path / "ours").touch()
    with keeping_all:
        compile_one("nowhere")
    assert not recwarn
