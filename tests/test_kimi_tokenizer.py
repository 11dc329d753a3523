"""Kimi's tokenizer files, read without the checkpoint's code."""

import base64
import json

import pytest

from moe_jax import MoEJaxError
from moe_jax.engine.tokenizer import Tokenizer

MERGES = [b"12", b"123", b"1234", b"ab", b"bC", "界".encode()[:2], "界".encode(), "界a".encode()]
FIRST = 256 + len(MERGES)


@pytest.fixture
def folder(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + MERGES
    (tmp_path / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(p).decode()} {i}\n" for i, p in enumerate(pieces))
    )
    names = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<think>": False}
    settings = {
        "added_tokens_decoder": {FIRST + i: {"content": n, "special": s} for i, (n, s) in enumerate(names.items())},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('The checkpoint ran its code.')")
    return tmp_path


def test_text_is_split_at_han_runs_capitals_and_three_digits(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("1234") == [257, ord("4")]
    assert tokenizer.encode("界abC") == [262, 259, ord("C")]
    assert tokenizer.encode("bC") == list(b"bC")
    assert tokenizer.decode(tokenizer.encode("x 界y🙂\n")) == "x 界y🙂\n"


def test_turns_end_with_im_end_which_also_stops_generation(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": "ab"}], {})) == [259, FIRST + 2]
    assert tokenizer.eos_ids == {FIRST + 1, FIRST + 2}
    assert tokenizer.decode([FIRST, FIRST + 3, 259, FIRST + 2]) == "<think>ab"


def test_a_cut_off_vocabulary_is_refused(folder):
    (folder / "tiktoken.model").write_text("YQ== 0\n")
    with pytest.raises(MoEJaxError, match="tiktoken.model is incomplete"):
        Tokenizer(folder)
