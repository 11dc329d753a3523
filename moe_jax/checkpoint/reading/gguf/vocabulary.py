"""The tokenizer's files and `generation_config.json`, rebuilt from a GGUF's metadata.

A GGUF has the tokens and merges, but only a name for how text is normalised and split. transformers' own reader of
them needs torch, knows few of those names and normalises nothing, so it does not give the publishers' tokens.
"""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from moe_jax.errors import MoEJaxError, check_at_most, check_choice
from moe_jax.models.families.family import Fields
from moe_jax.text.tokenizer import KIMI_PATTERN


class Splitting(NamedTuple):
    """How a byte-level tokenizer treats text before it merges bytes.

    Attributes:
        patterns: Each in turn cuts its matches out as pieces.
        whole_words: A piece that is a token is taken whole, whatever the merges would make of it.
        adds_bos: For a file that does not say.
    """

    patterns: Sequence[str]
    nfc: bool = False
    whole_words: bool = False
    adds_bos: bool = False


_ENDINGS, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> list[str]:
    return [rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"]


def _by_case(digits: str, ending: str = "") -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = [
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
]
_DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
]
# By the value of tokenizer.ggml.pre.
_SPLITTINGS = {
    "dbrx": Splitting(_by_words("{1,3}")),
    "deepseek-coder": Splitting([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", *_DEEPSEEK_V2[-2:]]),
    "deepseek-llm": Splitting(_DEEPSEEK_V2),
    "deepseek-r1-qwen": Splitting(_by_words(""), nfc=True),
    **dict.fromkeys(["deepseek-v3", "joyai-llm"], Splitting(_DEEPSEEK_V3)),
    "glm4": Splitting(_by_words("{1,3}"), whole_words=True),
    "gpt-2": Splitting([_GPT2]),
    "gpt-4o": Splitting(_by_case("{1,3}", f"{_ENDINGS}?"), whole_words=True),
    "kimi-k2": Splitting([KIMI_PATTERN], whole_words=True),
    **dict.fromkeys(
        ["llama-bpe", "llama-v3", "llama3"], Splitting(_by_words("{1,3}"), whole_words=True, adds_bos=True)
    ),
    "minimax-m2": Splitting(_by_case("{1,3}", f"{_ENDINGS}?"), nfc=True),
    "olmo": Splitting([_GPT2], nfc=True),
    "qwen2": Splitting(_by_words(""), nfc=True),
    "qwen35": Splitting(_by_words("", r"\p{L}\p{M}"), nfc=True),
    **dict.fromkeys(["refact", "smollm", "starcoder"], Splitting([r"\p{N}", _GPT2])),
    "smaug-bpe": Splitting(_by_words("{1,3}")),
    **dict.fromkeys(["pixtral", "tekken"], Splitting(_by_case(""), whole_words=True, adds_bos=True)),
}
# A GGUF keeps one id of a list of ends. These end a turn in every model that has them as control tokens.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "[EOS]",
    "<eos>",
    "<turn|>",
)
_GLM_ENDS = ("<|user|>", "<|observation|>")
# Kimi's converter takes every added token for a control token, but these are a part of the text.
_TAGS = ("<think>", "</think>", "<|open|>", "<|close|>", "<|sep|>")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}
_PADDING = re.compile(r"\[PAD\d+\]")
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_LONGEST_MERGED = 1024  # Characters. Finding a token's merges takes time as the square of its length.


def tokenizer_files(metadata: Fields, vocab_size: int) -> tuple[dict[str, str], dict[str, Any]]:
    """Each file's text by its name, and the special tokens' ids for `config.json`. A GGUF may have neither."""
    if (kind := metadata.get("tokenizer.ggml.model", "none")) in ("none", "no_vocab"):
        return {}, {}
    check_choice("tokenizer.ggml.model", kind, ["gemma4", "gpt2", "llama"])
    tokens = _listed(metadata, "tokens", str)
    types = _listed(metadata, "token_type", int, len(tokens))
    if not 0 < len(tokens) <= vocab_size:
        raise MoEJaxError(f"The tokenizer has {len(tokens):,} tokens, and the embedding {vocab_size:,} rows.")
    ids = {role: _id_of(metadata, key, len(tokens)) for role, key in _ROLES.items()}
    roles = {
        f"{role}_token": tokens[id] if id is not None and types[id] in _ADDED else None for role, id in ids.items()
    }
    tokenizer, adds_bos = _tokenizer(metadata, tokens, types)
    adds = {"bos": metadata.flag("tokenizer.ggml.add_bos_token", default=adds_bos)}
    adds["eos"] = metadata.flag("tokenizer.ggml.add_eos_token")
    if frame := {role: id for role, is_added in adds.items() if is_added and (id := ids[role]) is not None}:
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in frame]
        special = [{"id": role, "ids": [id], "tokens": [tokens[id]]} for role, id in frame.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)

    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles}
    special_ids = {"bos_token_id": ids["bos"], "eos_token_id": _ends(metadata, tokens, types) or None}
    sampling = {field: metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING.items()}
    sampling = {field: value for field, value in sampling.items() if isinstance(value, int | float) and value >= 0}
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings | _templates(metadata), indent=1),
        "generation_config.json": json.dumps(special_ids | sampling | ({"do_sample": True} if sampling else {})),
    }
    if metadata["general.architecture"] == "kimi-k3":  # Its chats are split by a rule that only `KimiVocabulary` has.
        added = {
            id: {"content": token.content, "special": token.special}
            for id, token in tokenizer.get_added_tokens_decoder().items()
        }
        files["tokenizer_config.json"] = json.dumps(roles | _templates(metadata) | {"added_tokens_decoder": added})
        files["tiktoken.model"] = _ranks(tokens, types)
        del files["tokenizer.json"]
    return files, special_ids


def _ranks(tokens: list[str], types: list[int]) -> str:
    """The learned tokens, as tiktoken keeps them."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    learned = {id: token for id, token in enumerate(tokens) if types[id] == TokenType.NORMAL}
    if not set("".join(learned.values())) <= byte_of.keys():
        raise MoEJaxError(
            "The metadata tokenizer.ggml.tokens has a token that is not of bytes, so the file is damaged."
        )
    pieces = {id: base64.b64encode(bytes(map(byte_of.__getitem__, token))) for id, token in learned.items()}
    return "".join(f"{piece.decode()} {id}\n" for id, piece in pieces.items())


def _listed(metadata: Fields, name: str, kind: type, count: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{name}")
    if not isinstance(values, list) or (values and type(values[0]) is not kind) or count not in (None, len(values)):
        each = "" if count is None else ", one for each token"
        raise MoEJaxError(f"The metadata tokenizer.ggml.{name} must be a list of {kind.__name__}{each}.")
    return values


def _id_of(metadata: Fields, role: str, count: int) -> int | None:
    if (id := metadata.get(key := f"tokenizer.ggml.{role}_token_id")) in (None, -1, 2**32 - 1):
        return None
    check_at_most(key, id, count - 1, minimum=0)
    return id


def _ends(metadata: Fields, tokens: list[str], types: list[int]) -> list[int]:
    stated = [_id_of(metadata, role, len(tokens)) for role in ("eos", "eot", "eom")]
    names = _ENDS + (_GLM_ENDS if metadata.get("tokenizer.ggml.pre") == "glm4" else ())
    named = [id for id, kind in enumerate(types) if kind == TokenType.CONTROL and tokens[id] in names]
    return list(dict.fromkeys(id for id in stated + named if id is not None))


def _templates(metadata: Fields) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    named = {
        name[len(key) + 1 :] or "default": text for name, text in metadata.items() if f"{name}.".startswith(f"{key}.")
    }
    if not all(isinstance(text, str) for text in named.values()):
        raise MoEJaxError(f"The metadata {key} must be a string.")
    if named.keys() <= {"default"}:
        return {"chat_template": named.get("default")}
    return {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}


def _tokenizer(metadata: Fields, tokens: list[str], types: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether it adds BOS if the file does not say."""
    # The converter pads the vocabulary to the embedding's rows, with tokens that are none of the tokenizer's.
    size = 1 + max((id for id, token in enumerate(tokens) if not _PADDING.fullmatch(token)), default=0)
    added = {id for id in range(size) if types[id] in _ADDED and tokens[id] and not _PADDING.fullmatch(tokens[id])}
    if len(set(tokens[:size])) < size:
        raise MoEJaxError("The metadata tokenizer.ggml.tokens lists a token twice, so the file is damaged.")
    learned = 1 + max(set(range(size)) - added, default=0)  # Added tokens after these are numbered as they are added.
    vocabulary = {token: id for id, token in enumerate(tokens[:learned])}
    special = {id for id in added if types[id] != TokenType.USER_DEFINED and tokens[id] not in _TAGS}
    if metadata["tokenizer.ggml.model"] == "gemma4":  # Its converter makes some special tokens plain, to show them.
        tokenizer, adds_bos, special = _gemma(metadata, vocabulary), True, added
    elif metadata["tokenizer.ggml.model"] == "llama":
        tokenizer, adds_bos = _sentencepiece(metadata, vocabulary, types), True
    else:
        splitting = _splitting(metadata)
        tokenizer, adds_bos = _byte_level(metadata, vocabulary, types, splitting), splitting.adds_bos
    tokenizer.add_tokens(
        [tokenizers.AddedToken(tokens[id], normalized=False, special=id in special) for id in sorted(added)]
    )
    return tokenizer, adds_bos


def _splitting(metadata: Fields) -> Splitting:
    if (name := metadata.get("tokenizer.ggml.pre", "default")) == "default":
        raise MoEJaxError(
            "The file does not name its pre-tokenizer (tokenizer.ggml.pre). Convert it with a newer llama.cpp."
        )
    check_choice("pre-tokenizer", name, _SPLITTINGS)
    # llama.cpp takes Granite's tokenizer for Refact's, but it does not split off digits.
    return _SPLITTINGS["gpt-2" if (name, metadata["general.architecture"]) == ("refact", "granitemoe") else name]


def _byte_level(
    metadata: Fields, vocabulary: dict[str, int], types: list[int], splitting: Splitting
) -> tokenizers.Tokenizer:
    if KIMI_PATTERN in splitting.patterns:  # tiktoken joins any two parts that make a token. The file has only one way.
        merges = _all_merges(vocabulary, types, [-id for id in range(len(types))])
    else:
        merges = _stored_merges(metadata, vocabulary)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _stored_merges(metadata: Fields, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    stored = _listed(metadata, "merges", str) if "tokenizer.ggml.merges" in metadata else []
    merges = [merge.partition(" ")[::2] for merge in stored]
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise MoEJaxError(
                f"The merge of {left[:50]!r} and {right[:50]!r} is not of tokens, so the file is damaged."
            )
    return merges


def _gemma(metadata: Fields, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece's spelling, but with stored merges, and no space before a text."""
    unknown = "<unk>" if "<unk>" in vocabulary else None
    merges = _stored_merges(metadata, vocabulary)
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _sentencepiece(metadata: Fields, vocabulary: dict[str, int], types: list[int]) -> tokenizers.Tokenizer:
    scores = _listed(metadata, "scores", float, len(types))
    if len({score for score, kind in zip(scores, types, strict=True) if kind == TokenType.NORMAL}) == 1:
        scores = [
            -id for id in range(len(types))
        ]  # Converted from a tokenizer.json, whose order of merges is the ids'.
    unknown = next((token for token, id in vocabulary.items() if types[id] == TokenType.UNKNOWN), None)
    merges = _all_merges(vocabulary, types, scores)
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, adds_space = tokenizers.Tokenizer(model), metadata.flag("tokenizer.ggml.add_space_prefix", default=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if adds_space else "never", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer


def _all_merges(vocabulary: dict[str, int], types: list[int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Every pair of tokens that makes another, the best scores first. Of equals, a longer left part goes first."""
    normal = {
        token for token, id in vocabulary.items() if types[id] == TokenType.NORMAL and len(token) <= _LONGEST_MERGED
    }
    pairs = ((token[:cut], token[cut:]) for token in vocabulary if token in normal for cut in range(1, len(token)))
    merges = [(left, right) for left, right in pairs if left in normal and right in normal]
    return sorted(merges, key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0]), -len(pair[1])))
