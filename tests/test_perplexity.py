"""`perplexity` and its command, against transformers' logits and sums in NumPy."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.commands import perplexity as command
from moe_jax.corpus.samples import read_samples
from tests.helpers import GRANITE, assign, copy_checkpoint, expected

WANTED = expected("granite")
IDS = WANTED["input_ids"]


def log_probs(logits):
    logits = np.float64(logits)[:, :-1]
    return logits - np.logaddexp.reduce(logits, 2, keepdims=True)


def of_next(logits, ids=IDS):
    return np.take_along_axis(log_probs(logits), ids[:, 1:, None], 2)[..., 0]


@pytest.fixture(scope="module")
def model():
    return moe_jax.load(GRANITE, dtype="float32")


def test_the_command_compares_a_quantised_model_with_transformers(tmp_path, capsys):
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"token_ids": ids}) + "\n" for ids in IDS.tolist()))
    flags = f"--model {GRANITE} --quantize int4 --against {GRANITE} --data {file} --dtype float32".split()
    command.main([*flags, "--json"])
    logits = moe_jax.load(GRANITE, quantize="int4", dtype="float32")(IDS)
    ours, theirs = log_probs(logits), log_probs(WANTED["logits"])
    wanted = {
        "perplexity": np.exp(-of_next(logits).mean()),
        "reference_perplexity": np.exp(-of_next(WANTED["logits"]).mean()),
        "kl_divergence": (np.exp(theirs) * (theirs - ours)).sum(2).mean(),
        "top_1_agreement": (ours.argmax(2) == theirs.argmax(2)).mean(),
        "tokens": IDS[:, 1:].size,
    }
    assert json.loads(capsys.readouterr().out) == pytest.approx(wanted, rel=1e-3)
    assert wanted["top_1_agreement"] < 1
    command.main(flags)
    assert f"same top token          {wanted['top_1_agreement']:.2%}" in capsys.readouterr().out


def test_second_half_scores_what_llama_cpp_does(model):
    """The last document is a full window, and then a short one that is left out."""
    length = IDS.shape[1]
    scores = moe_jax.perplexity(model, [IDS[0], [*IDS[1], 5, 6, 7]], seq_len=length, second_half=True)
    wanted = of_next(WANTED["logits"])[:, length // 2 :]
    assert (scores.tokens, scores.kl_divergence) == (wanted.size, None)
    assert scores.perplexity == pytest.approx(np.exp(-wanted.mean()), rel=1e-4)


@pytest.mark.slow
def test_long_windows_on_several_devices(model):
    ids = np.random.default_rng(0).integers(3, 259, (3, 300))
    scores = moe_jax.perplexity(GRANITE, list(ids), against=model, layout="dep2", dtype="float32")
    assert scores.perplexity == pytest.approx(np.exp(-of_next(model(ids), ids).mean()), rel=1e-4)
    assert scores.kl_divergence < 1e-6


def test_a_text_is_the_same_in_a_file_a_row_and_a_list(tmp_path):
    text = "Zwölf Boxkämpfer\n\njagen Viktor."
    (tmp_path / "a.txt").write_bytes(("\ufeff" + text + "\n").replace("\n", "\r\n").encode())
    (tmp_path / "a.jsonl").write_text('{"text": ""}\n' + json.dumps({"text": text}))
    ids = Tokenizer.from_file(str(GRANITE / "tokenizer.json")).encode(text).ids
    bos = ids[0]  # Every window starts with it.
    for documents in ([text], tmp_path / "a.txt", str(tmp_path / "a.jsonl")):
        samples, is_cut = read_samples("data", documents, GRANITE, 259, 16, 30)
        assert samples.input_ids[samples.segment_ids >= 0].tolist() == [*ids[:16], bos, *ids[17:30]]
        assert (samples.positions[1, :14].tolist(), is_cut) == (list(range(14)), True)
    assert not read_samples("data", [text], GRANITE, 259, 16, len(ids))[1]


def test_a_conversation_goes_through_the_chat_template(tmp_path):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (file := tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    wanted = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(messages)["input_ids"]
    assert read_samples("data", file, GRANITE, 259, 512, 512)[0].input_ids.tolist() == [wanted]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 513}, "seq_len"),
        ({"max_tokens": 2**21}, "max_tokens"),
        ({"second_half": True}, "data has none of 512"),
        ({"against": "granite-1b"}, "the reference 49,155, so their predictions cannot be compared"),
        ({"quantize": "int4"}, "quantize is an option of load, and the model is loaded already"),
        ({"agianst": GRANITE}, "Unknown option 'agianst'"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.perplexity(model, ["Some text"], **options)


def test_another_tokenizer_of_the_same_size_is_refused(model, tmp_path):
    spec = json.loads((file := copy_checkpoint(GRANITE, tmp_path) / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["z"] = vocabulary["z"], vocabulary["a"]
    file.write_text(json.dumps(spec))
    with pytest.raises(MoEJaxError, match="different tokenizers"):
        moe_jax.perplexity(model, ["abc"], against=tmp_path)


def test_a_model_that_gives_nan_is_not_given_a_score():
    model = moe_jax.load(GRANITE, dtype="float32")
    assign(model.norm.weight, np.nan)
    with pytest.raises(MoEJaxError, match="The model's mean loss is nan"):
        moe_jax.perplexity(model, IDS.tolist())
