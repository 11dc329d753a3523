"""Kimi-K2.5's images against transformers: preprocessing, the model, the engine, the server and the export."""

import base64
import io
import json

import numpy as np
import openai
import optax
import PIL.Image
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import LLM, MoEJaxError, train
from moe_jax.text.images import Image, ImageReader
from tests.helpers import FIXTURES, arrays, assert_close, copy_checkpoint, extra, greedy, keep_largest_steps
from tests.test_server import NAME, Served

FOLDER = FIXTURES / "kimi_k25_vision"
WANTED = dict(np.load(FOLDER / "images.npz"))
FIRST, SECOND, IDS, GREEDY = WANTED["first"], WANTED["second"], WANTED["input_ids"], WANTED["greedy"][0].tolist()
PIXELS = {name: WANTED[name] for name in ("pixel_values", "image_grid_thw")}
PLACEHOLDER = 259
OPTIONS = {"max_num_tokens": 7, "max_batch_size": 2, "kv_cache": {"tokens_per_block": 4, "max_tokens": 256}}


def file_of(image, format="PNG", **options):
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat(first, second):
    parts = [
        "Is ",
        {"type": "image_url", "image_url": {"url": first}},
        " like ",
        {"type": "image", "image": second},
        "?",
    ]
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


@pytest.fixture(scope="module")
def model():
    return moe_jax.load(FOLDER)


@pytest.fixture(scope="module")
def llm(model):
    return keep_largest_steps(LLM(model, **OPTIONS))


@pytest.fixture
def read(model):
    return lambda source: ImageReader(model.config.vision, FOLDER).read("It", source)


def test_preprocessing_is_exact_unless_it_resizes_and_then_within_two_levels_of_255(read):
    (first, *first_grid), (second, *second_grid) = (read(image).patches(4) for image in (FIRST, SECOND))
    assert [[1, *first_grid], [1, *second_grid]] == PIXELS["image_grid_thw"].tolist()
    assert_close(first, PIXELS["pixel_values"][: len(first)], 1e-6)
    levels = np.abs(second - PIXELS["pixel_values"][len(first) :]) * 0.3 * 255
    assert levels.max() < 2.01
    assert levels.mean() < 0.05


def test_an_image_in_another_spelling_is_the_same(read):
    exif, plain = PIL.Image.Exif(), PIL.Image.fromarray(FIRST)
    exif[0x0112] = 6  # It is to be turned clockwise.
    files = [file_of(FIRST, "BMP"), file_of(FIRST, "WEBP", lossless=True), file_of(np.rot90(FIRST), exif=exif)]
    wrapped = "DATA:;charset=utf-8;BASE64," + base64.encodebytes(file_of(FIRST)).decode()
    assert {read(source) for source in (plain, plain.convert("RGBA"), wrapped, *map(data_url, files))} == {read(FIRST)}
    assert Image.from_json(json.loads(json.dumps(read(FIRST).as_json()))) == read(FIRST)


def test_a_transparent_or_16_bit_image_is_seen_as_on_a_white_page(read):
    ink = np.arange(64).reshape(8, 8) % 3 == 0
    page = np.where(ink, 100, 255).astype(np.uint8)
    grey, alpha = np.where(ink, 100, 0).astype(np.uint8), ink.astype(np.uint8) * 255
    files = [file_of(np.dstack([grey] * channels + [alpha])) for channels in (1, 3)]
    files += [file_of(PIL.Image.fromarray(grey).convert(mode), transparency=0) for mode in ("L", "P")]
    files += [file_of(np.dstack([grey] * 3), transparency=(0, 0, 0)), file_of(page.astype(np.uint16) * 257)]
    assert {read(data_url(file)) for file in files} == {read(page)}


def test_the_publishers_settings_read_as_transformers(model, read, tmp_path):
    settings = {"in_patch_limit": 80, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": settings}))
    assert ImageReader(model.config.vision, tmp_path).read("It", SECOND) == read(SECOND)


def test_two_images_give_transformers_logits_and_are_not_scored(model):
    assert_close(model(IDS, **PIXELS), WANTED["logits"], 1e-4)
    assert ((model.log_probs(IDS, **PIXELS) == 0) == (IDS[:, 1:] == PLACEHOLDER)).all()


def test_a_chat_gives_transformers_tokens_and_another_image_no_false_hit(llm):
    (output,) = llm.chat(chat(data_url(file_of(FIRST)), PIL.Image.fromarray(SECOND)), greedy(logprobs=0))
    assert (output.prompt_token_ids, output.token_ids) == (IDS[0].tolist(), GREEDY)
    (again,) = llm.chat(chat(FIRST, SECOND), greedy())
    assert (again.token_ids, again.num_cached_tokens) == (GREEDY, (IDS.size - 1) // 4 * 4)

    (other,) = llm.chat(chat(FIRST, SECOND[::-1]), greedy(logprobs=0))
    assert other.prompt_token_ids == output.prompt_token_ids
    assert other.num_cached_tokens == np.flatnonzero(IDS[0] == PLACEHOLDER)[6] // 4 * 4  # The first image has 6 tokens.
    llm.release_cache()
    assert llm.chat(chat(FIRST, SECOND[::-1]), greedy())[0].token_ids == other.token_ids
    assert other.outputs[0].logprobs != output.outputs[0].logprobs


def test_generate_takes_vllms_form_beside_plain_prompts(llm):
    text = "[user]Is (<|media_pad|>) like (<|media_pad|>)?[assistant]"
    llm.release_cache()
    outputs = llm.generate([[5, 6, 7], {"prompt": text, "multi_modal_data": {"image": [FIRST, SECOND]}}], greedy())
    assert outputs[1].token_ids == GREEDY


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"layout": "dep2", "disaggregation": {"prefill": [{}]}}, extra({"layout": "tep2"}), extra({"max_num_tokens": 1})],
    ids=str,
)
def test_other_engines_give_the_same_tokens(options):
    outputs = keep_largest_steps(LLM(FOLDER, **OPTIONS | options)).chat([chat(FIRST, SECOND)] * 2, greedy())
    assert [output.token_ids for output in outputs] == [GREEDY] * 2


@pytest.mark.slow
def test_the_server_takes_data_urls_and_nothing_else():
    served, urls = Served(FOLDER), [data_url(file_of(image)) for image in (FIRST, SECOND)]
    try:
        fields = {"model": NAME, "max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True}}
        reply = served.client.chat.completions.create(messages=chat(*urls), **fields)
        assert (reply.choices[0].token_ids, reply.usage.prompt_tokens) == (GREEDY, IDS.size)
        texts = [part.get("text") for part in chat(*urls)[0]["content"]]
        parts, blocks = ([{"type": kind, "text": text} for text in texts] for kind in ("input_text", "text"))
        for place, url in zip((1, 3), urls, strict=True):
            source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
            parts[place], blocks[place] = {"type": "input_image", "image_url": url}, {"type": "image", "source": source}
        fields_of_response = {"model": NAME, "max_output_tokens": 8, "temperature": 0}
        response = served.client.responses.create(input=[{"role": "user", "content": parts}], **fields_of_response)
        assert (response.output_text, response.usage.input_tokens) == (reply.choices[0].message.content, IDS.size)
        count = served.http("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": blocks}]})[1]
        assert json.loads(count) == {"input_tokens": IDS.size}
        for url in ("http://{}:{}/health".format(*served.address), str(FOLDER / "images.npz")):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                served.client.chat.completions.create(messages=chat(url, url), **fields)
        assert served.http("/tokenize", {"messages": chat(*urls)})[0] == 400
        assert served.http("/v1/completions", {"prompt": [{"prompt": "a"}]})[0] == 400
    finally:
        served.close()


@pytest.mark.slow
def test_training_on_text_leaves_the_tower_alone_and_the_export_has_the_published_names(tmp_path):
    model = moe_jax.load(FOLDER, dtype="float32")
    before = arrays(model)
    train.Trainer(model, optax.adamw(0.1, weight_decay=0.1), remat=False).step([[5, 6, 7]])
    train.export(model, tmp_path / "out")
    np.testing.assert_equal(after := arrays(moe_jax.load(tmp_path / "out")), arrays(model))
    assert all(np.array_equal(before[path], after[path]) for path in before if path.startswith("vision."))
    names = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert {"vision_tower.patch_embed.proj.weight", "mm_projector.pre_norm.bias"} <= names.keys()
    assert (tmp_path / "out/preprocessor_config.json").exists()


def test_a_checkpoint_with_part_of_a_tower_takes_text_and_says_why(tmp_path, caplog):
    path = copy_checkpoint(FOLDER, tmp_path) / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if name != "mm_projector.proj.2.bias"}, path)
    llm = LLM(tmp_path)
    assert "takes only text. The checkpoint has no tensor mm_projector.proj.2.bias" in caplog.text
    with pytest.raises(MoEJaxError, match="has an image. Only text"):
        llm.chat(chat(FIRST, SECOND))
    with pytest.raises(MoEJaxError, match="placeholder token"):
        llm.generate([5, PLACEHOLDER])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: "image.png", "must be a data URL"),
        (lambda: np.zeros((4, 4, 3)), "must be a data URL"),
        (lambda: data_url(b"<svg/>"), "not in one of the formats"),
        (lambda: data_url(file_of(FIRST, "TIFF")), "not in one of the formats"),
        (lambda: data_url(file_of(SECOND)[:2000]), "cannot be decoded"),
        (lambda: "data:image/png;base64,abcde", "cannot be decoded"),
        (lambda: data_url(file_of(PIL.Image.new("1", (8193, 8192)))), "has 8193 x 8192 pixels"),
        (lambda: PIL.Image.new("RGB", (0, 4)), "has 0 x 4 pixels"),
    ],
)
def test_a_bad_image_is_refused(llm, source, message):
    with pytest.raises(MoEJaxError, match=f"Prompt 0's image 1 .*{message}"):
        llm.chat(chat(FIRST, source()))


@pytest.mark.parametrize(
    ("ids", "images", "message"),
    [
        ([5, PLACEHOLDER], [], "has 0 image.*259 1 time"),
        ([5], [FIRST], "has 1 image.*259 0 time"),
        ([PLACEHOLDER] * 65, [FIRST] * 65, "the limit is 64"),
        ([PLACEHOLDER] * 20, [SECOND] * 20, "too long"),
    ],
)
def test_a_prompt_that_does_not_suit_its_images_is_refused(llm, ids, images, message):
    with pytest.raises(MoEJaxError, match=message):
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"image": images}})


def test_a_users_text_is_never_a_placeholder(llm):
    (output,) = llm.chat([{"role": "user", "content": "<|media_pad|>"}], greedy(1))
    assert PLACEHOLDER not in output.prompt_token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_grid_thw": None}, "go together"),
        ({"image_grid_thw": [1, 4, 6]}, r"shape \[images, 3\]"),
        ({"image_grid_thw": [[2, 4, 6]]}, "Video"),
        ({"image_grid_thw": [[1, 3, 6]]}, "multiples of"),
        ({"image_grid_thw": [[1, 4, 6]]}, "pixel_values has shape"),
        ({"pixel_values": PIXELS["pixel_values"].astype(int)}, "normalised floats"),
        ({"input_ids": IDS[:, :15]}, "but input_ids has 4 of"),
    ],
)
def test_a_call_that_does_not_suit_its_images_is_refused(model, changes, message):
    with pytest.raises(MoEJaxError, match=message):
        model(**PIXELS | {"input_ids": IDS} | changes)
