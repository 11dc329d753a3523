"""A GGUF's tokenizer against transformers' own classes, tiktoken, and the published Granite's."""

import json
import os
import random
from pathlib import Path

import pytest
import tiktoken
import tokenizers
import transformers
from gguf import TokenType
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moe_jax.checkpoint.reading.gguf.header import read_header
from moe_jax.checkpoint.reading.gguf.parts import Part
from moe_jax.checkpoint.reading.gguf.vocabulary import tokenizer_files
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.models.families.family import Fields
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import KIMI_PATTERN, Tokenizer
from tests.gguf_files import converted
from tests.gguf_sources import gemma_tokenizer
from tests.helpers import GRANITE

BITS = [" ", "  ", "\n", "\r\n", "\t", "1", "23", "4567", "'s", "'LL", "a", "The", "fooBar", "é", "e\u0301", "中文"]
BITS += ["😀", "٣", "½", ".", "!?", "/", "ไทย์", "\u00a0"]
TEXTS = ["".join(random.Random(seed).choices(BITS, k=20)) for seed in range(200)]
SPELLING = bytes_to_unicode()


def learned(spell, alphabet):
    """Tokens and merges that were learned from unsplit text, so that any other splitting gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(map(spell, TEXTS), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


@pytest.fixture(scope="module")
def byte_level():
    return learned(lambda text: "".join(SPELLING[byte] for byte in text.encode()), list(SPELLING.values()))


def rebuilt(folder, tokens, types, others=None, **ggml):
    ggml = {"model": "gpt2", "tokens": tokens, "token_type": list(map(int, types))} | ggml
    metadata = {"general.architecture": "llama", **{f"tokenizer.ggml.{key}": value for key, value in ggml.items()}}
    files, ids = tokenizer_files(Fields(metadata | (others or {})), len(tokens))
    for name, text in (files | {"config.json": json.dumps(ids | {"model_type": "llama"})}).items():
        (folder / name).write_text(text)
    return Tokenizer(folder)


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


@pytest.mark.parametrize(
    ("pre", "name"),
    [
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
        ("gpt-2", "GPT2Tokenizer"),
        ("olmo", "GPTNeoXTokenizer"),
    ],
)
def test_byte_level_tokens_are_those_of_transformers_class(pre, name, byte_level, tmp_path):
    tokens, merges = byte_level
    ours = rebuilt(tmp_path, tokens, [1] * len(tokens), pre=pre, merges=list(map(" ".join, merges)))
    theirs = getattr(transformers, name)(vocab=numbered(tokens), merges=merges)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_kimis_tokens_are_tiktokens(byte_level, tmp_path):
    (tokens, _), byte_of = byte_level, {letter: byte for byte, letter in SPELLING.items()}
    ranks = {bytes(map(byte_of.get, token)): id for id, token in enumerate(tokens)}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ours = rebuilt(tmp_path, tokens, [1] * len(tokens), pre="kimi-k2")
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_kimi_k3_encodes_an_attributes_value_apart_from_its_quotes(tmp_path):
    marks, size = ["<|open|>", "<|sep|>", "<|end_of_msg|>"], 256 + 2
    tokens, types = [*map(SPELLING.get, range(256)), '="', '="_', *marks], [1] * size + [3] * 3
    template = '<|open|>message name="_b"<|sep|>{{ messages[0].content }}<|end_of_msg|>'
    others = {"general.architecture": "kimi-k3", "tokenizer.chat_template": template}
    ours = rebuilt(tmp_path, tokens, types, others, pre="kimi-k2", eos_token_id=size + 2)
    conversation = ChatReader(ours).read("It", [{"role": "user", "content": 'a="_'}])
    wanted = [size, *b"message name", 256, *b'_b"', size + 1, *b"a", 257, size + 2]
    assert list(conversation.encode(conversation.prompt())) == [wanted]
    assert ours.decode([size, *"é".encode(), size + 2]) == "<|open|>é"
    assert ours.eos_ids == {size + 2}


def test_sentencepiece_tokens_are_those_of_transformers_llama(tmp_path):
    pieces, _ = learned(lambda text: text.replace(" ", "\u2581").replace("😀", ""), [])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256 + [1] * len(pieces)
    scores = [-float(id) for id in random.Random(0).sample(range(len(tokens)), len(tokens))]
    ours = rebuilt(tmp_path, tokens, types, model="llama", scores=scores, bos_token_id=1, eos_token_id=2)
    merges = transformers.tokenization_utils_base.generate_merges(
        numbered(tokens), dict(zip(tokens, scores, strict=True))
    )
    theirs = transformers.LlamaTokenizer(vocab=numbered(tokens), merges=merges, add_bos_token=True)
    for text in [*TEXTS, "<s>[INST] a</s>The"]:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.token_bytes(3 + 0xF0) == b"\xf0"


def test_added_tokens_ends_templates_and_sampling_come_from_the_metadata(tmp_path):
    added = {
        "<｜begin▁of▁sentence｜>": 3,
        "<|return|>": 3,
        "[PAD258]": 5,
        "<|end|>": 3,
        "<|call|>": 3,
        "<think>": 3,
        "  ": 4,
    }
    tokens, types = [*SPELLING.values(), *added, "[PAD263]"], [1] * 256 + [*added.values(), 5]
    others = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "general.sampling.temp": 0.6,
    }
    ours = rebuilt(
        tmp_path, tokens, types, others, pre="gpt-4o", bos_token_id=256, eos_token_id=257, add_bos_token=True
    )
    assert ours.encode("<think>  <|end|><|call|>") == [256, 261, 262, 259, 260]
    assert ours.decode([256, 261, 262, 259, 263]) == "<think>  "
    assert len(ours.encode("[PAD258][PAD263]")) == 17
    assert ours.eos_ids == {257, 260}
    assert ours.generation_config["temperature"] == 0.6
    assert ours.require("Chat").renderer.chat_template == {"default": "plain", "tool_use": "tools"}


def assert_same(ours, theirs, texts):
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    assert (ours.special_tokens, ours.eos_ids) == (theirs.special_tokens, theirs.eos_ids)
    assert ours.require("Chat").renderer.chat_template == theirs.require("Chat").renderer.chat_template


def test_a_converted_tokenizer_is_its_source(tmp_path):
    assert_same(
        Tokenizer(open_source(converted("granite", tmp_path)).folder), Tokenizer(GRANITE), [*TEXTS, "<bos>a<eos>"]
    )


def test_gemmas_converted_tokenizer_is_its_source(tmp_path):
    gemma_tokenizer().save_pretrained(tmp_path / "source")
    ours, theirs = Tokenizer(open_source(converted("gemma4", tmp_path)).folder), Tokenizer(tmp_path / "source")
    assert_same(ours, theirs, texts := [*TEXTS, " The<|channel> The<turn|>\n\n"])
    assert [ours.decode(ours.encode(text)) for text in texts] == [theirs.decode(theirs.encode(text)) for text in texts]


@pytest.mark.torch
def test_gemmas_published_vocabulary_gives_the_tokens_that_llama_cpp_expects(tmp_path):
    if not (checkout := os.environ.get("LLAMA_CPP")):
        pytest.skip("LLAMA_CPP names no checkout of llama.cpp")
    path = Path(checkout, "models/ggml-vocab-gemma-4.gguf")
    metadata = read_header([Part(path)]).metadata
    ours = rebuilt(tmp_path, metadata["tokenizer.ggml.tokens"], [], metadata)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    wanted = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [ours.encode(text, add_special_tokens=False) for text in texts] == wanted
    assert [ours.decode(ids) for ids in wanted] == texts


@pytest.mark.hub
def test_granites_tokens_are_the_hubs_though_llama_cpp_splits_digits(tmp_path):
    theirs = Tokenizer(open_source("ibm-granite/granite-3.1-1b-a400m-instruct").folder)
    stored, renderer = json.loads(Path(theirs.folder, "tokenizer.json").read_text()), theirs.require("Chat").renderer
    tokens = renderer.convert_ids_to_tokens(range(len(renderer)))
    types = [TokenType.CONTROL if id in theirs.special_tokens else 1 for id in range(len(tokens))]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stored["model"]["merges"]]
    others = {"general.architecture": "granitemoe", "tokenizer.chat_template": renderer.chat_template}
    assert_same(rebuilt(tmp_path, tokens, types, others, pre="refact", merges=merges, eos_token_id=0), theirs, TEXTS)
