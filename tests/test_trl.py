"""Each objective beside TRL's own trainer, on one model and the same rows. It needs torch and trl.

TRL tokenises the rows, and makes its batches, advantages and losses itself. Only its sampling is replaced.
"""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax
from moe_jax import train
from tests.chats import TEMPLATES, chat, chat_model
from tests.random_models import EAGER, random_model

pytestmark = pytest.mark.torch

TOLERANCE, RATE = 1e-4, 0.05
FIELDS = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
FIELDS |= {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FIELDS |= {"norm_topk_prob": True, "router_aux_loss_coef": 0.0, "eos_token_id": 2}
TRIPLES = [
    ("The sky is", " blue.", " green, I think."),
    ("Hi", " there", " you"),
    ("2+2=", "4", "22"),
    ("a", "bcd", "e"),
]
PREFERENCES = {
    "standard": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TRIPLES],
    "standard, implicit": [{"chosen": p + c, "rejected": p + r} for p, c, r in TRIPLES],
    "conversational": [
        {"prompt": chat("q", "a", p), "chosen": chat(p, c)[1:], "rejected": chat(p, r)[1:]} for p, c, r in TRIPLES
    ],
    "conversational, implicit": [{"chosen": chat(p, c), "rejected": chat(p, r)} for p, c, r in TRIPLES],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two models with one tokenizer. Its template writes nothing after a turn's end, which TRL would train."""
    import torch

    made = [tmp_path_factory.mktemp(name) for name in ("model", "other")]
    for seed, folder in enumerate(made):
        chat_model(folder, TEMPLATES["plain"].replace("\n\n", ""))
        with torch.no_grad():
            model = random_model(torch, "qwen3_moe", seed, FIELDS)
            model.lm_head.weight[2] *= 4  # So that some completions end by themselves.
        model.save_pretrained(folder)
    return made


def theirs(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, **EAGER)


def their_trainer(kind, folder, rows, settings, **arguments):
    import datasets
    import transformers
    import trl

    common = {"output_dir": folder / "out", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    common |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    common |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "max_steps": 1}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<eos>")
    return getattr(trl, f"{kind}Trainer")(
        model=theirs(folder),
        args=getattr(trl, f"{kind}Config")(**common | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **arguments,
    )


def their_steps(trainer):
    """Each step's logged figures, and the last step's gradients."""
    import transformers

    gradients = {}

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update({name: x.grad.numpy().copy() for name, x in model.named_parameters() if x.requires_grad})

    trainer.add_callback(Keep())
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], gradients


def sgd():
    """Its state is the last gradient."""
    return optax.chain(optax.trace(0.0), optax.scale(-RATE))


def check_gradients(trainer, wanted, folder):
    """Ours goes to transformers as a checkpoint, to be named as its own is."""
    trained = nnx.state(trainer.model, trainer.optimizer.wrt)
    last = jax.tree.leaves(trainer.optimizer.opt_state)
    nnx.update(trainer.model, jax.tree.unflatten(jax.tree.structure(trained), last))
    if trainer.model.lora:
        train.export_adapter(trainer.model, folder)
        ours = load_file(folder / "adapter_model.safetensors")
        wanted = {name.replace(".default", ""): value for name, value in wanted.items()}
    else:
        train.export(trainer.model, folder)
        ours = {name: value.detach().numpy() for name, value in theirs(folder).named_parameters()}
    errors = {name: np.abs(ours[name] - value).max() / np.abs(value).max() for name, value in wanted.items()}
    print(f"The largest error of a gradient, over that tensor's largest value: {max(errors.values()):.1e}")
    assert all(error <= TOLERANCE for error in errors.values()), errors


def check_figures(ours, wanted, names):
    """`ours` has the means over TRL's `wanted` steps."""
    means = {name: np.mean([row[name] for row in wanted]) for name in names}
    print(f"The loss is {ours['loss']:.7f}, and TRL's {means['loss']:.7f}")
    assert {name: ours[name] for name in names} == pytest.approx(means, rel=TOLERANCE, abs=1e-6)


DPO_FIGURES = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]


@pytest.mark.parametrize(
    ("rows", "options", "ours"),
    [
        ("standard", {}, {}),
        ("standard, implicit", {"loss_type": "ipo", "beta": 0.5}, {}),
        ("conversational", {"loss_type": "robust", "label_smoothing": 0.2}, {"accumulate": 2}),
        ("conversational, implicit", {"loss_type": "hinge"}, {}),
        ("standard", {"loss_type": "sigmoid_norm", "max_length": 14}, {}),
    ],
)
def test_dpo_agrees_with_trl(folders, tmp_path, rows, options, ours):
    raw, rows = rows == "standard", PREFERENCES[rows]
    settings = options | {"per_device_train_batch_size": len(rows)}
    wanted, gradients = their_steps(their_trainer("DPO", folders[0], rows, settings, ref_model=theirs(folders[1])))
    model, reference = map(moe_jax.load, folders)
    trainer = train.DPO(model, sgd(), reference, raw=raw, remat=False, **options, **ours)
    check_figures(trainer.step(rows), wanted, DPO_FIGURES)
    check_gradients(trainer, gradients, tmp_path / "gradient")


def test_dpo_under_lora_agrees_with_trl_and_peft(folders, tmp_path):
    """By the second step the adapters have moved, and the reference is the model without them."""
    import peft

    rows, lora = (
        PREFERENCES["conversational"],
        peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]),
    )
    settings = {"per_device_train_batch_size": len(rows), "max_steps": 2, "beta": 0.5}
    other = their_trainer("DPO", folders[0], rows, settings, peft_config=lora)
    other.model.save_pretrained(tmp_path / "start")
    wanted, gradients = their_steps(other)
    trainer = train.DPO(moe_jax.load(folders[0], adapter=tmp_path / "start"), sgd(), beta=0.5)
    trainer.step(rows)
    check_figures(trainer.step(rows), wanted[1:], DPO_FIGURES)
    check_gradients(trainer, gradients, tmp_path / "gradient")


def mean_id(completion_ids, **_):
    return [float(np.mean(ids)) / 100 for ids in completion_ids]


def text_length(prompts, completions, scale, **_):
    """It reads each argument in TRL's form, and does not apply to every completion."""
    if not isinstance(prompts[0], str):
        prompts, completions = ([messages[-1]["content"] for messages in each] for each in (prompts, completions))
    return [
        x * len(text) / len(prompt) if x else None for prompt, text, x in zip(prompts, completions, scale, strict=True)
    ]


@pytest.mark.parametrize(
    ("raw", "options", "ours"),
    [
        (True, {}, {}),
        (False, {"loss_type": "grpo", "beta": 0.1, "temperature": 0.8, "num_iterations": 2}, {"accumulate": 2}),
        (False, {"epsilon_high": 0.28, "mask_truncated_completions": True, "num_iterations": 2}, {}),
        (
            True,
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2}
            | {"epsilon": 0.05, "epsilon_high": 0.07, "scale_rewards": "batch"},
            {},
        ),
        (True, {"loss_type": "dr_grpo", "scale_rewards": "none", "num_iterations": 2}, {}),
    ],
    ids=["default", "grpo", "dapo", "gspo", "dr_grpo"],
)
def test_grpo_agrees_with_trl(folders, tmp_path, raw, options, ours):
    """A second iteration is clipped. TRL routes it afresh, so there the samples' routes are not replayed."""
    rows = [{"prompt": text if raw else chat(text), "scale": index / 4} for index, (text, _, _) in enumerate(TRIPLES)]
    options = options | {"num_generations": 4, "max_completion_length": 12, "reward_weights": [1.0, 0.5]}
    sampled, updates = [], options.get("num_iterations", 1)

    def keep_and_reward(completion_ids, **_):
        sampled[:] = completion_ids
        return mean_id(completion_ids)

    reference = {"ref_model": moe_jax.load(folders[1])} if "beta" in options else {}
    funcs, ours = [keep_and_reward, text_length], ours | {"raw": raw, "remat": False, "replay_routes": updates == 1}
    with train.GRPO(moe_jax.load(folders[0]), sgd(), funcs, **reference, **options, **ours) as trainer:
        found = trainer.step(rows)
    settings = options | {"per_device_train_batch_size": 16, "shuffle_dataset": False, "max_steps": updates}
    other = their_trainer("GRPO", folders[0], rows, settings, reward_funcs=[mean_id, text_length])
    if reference:
        other.ref_model.load_state_dict(theirs(folders[1]).state_dict())
    other._generate_single_turn = lambda *_: (sampled, None, None)
    wanted, gradients = their_steps(other)
    assert 0 < found["completions/clipped_ratio"] < 1
    assert (found["clip_ratio/region_mean"] > 0) == (updates > 1)
    check_figures(found, wanted, ["loss", "kl"] if reference else ["loss"])
    for name in ("reward", "reward_std", "rewards/text_length/mean", "completions/clipped_ratio"):
        assert found[name] == pytest.approx(wanted[0][name], rel=TOLERANCE), name
    check_gradients(trainer, gradients, tmp_path / "gradient")


@pytest.mark.parametrize(
    ("options", "ours"),
    [({"beta": 0.0}, {}), ({"beta": 1.0, "temperature": 2.0}, {"accumulate": 2}), ({"beta": 0.3}, {})],
)
def test_distillation_agrees_with_trl(folders, tmp_path, monkeypatch, options, ours):
    monkeypatch.setattr("moe_jax.models.scoring.SCORED_AT_ONCE", 20)
    rng = np.random.default_rng(0)
    ids, is_target, segments = np.zeros((4, 24), int), np.zeros((4, 24), bool), np.full((4, 24), -1)

    def answer(prompts, _):
        answers = [rng.integers(3, 250, length).tolist() for length in (9, 3, 12, 6)]
        for row, (prompt, own) in enumerate(zip(prompts, answers, strict=True)):
            end = len(prompt + own)
            ids[row, :end], is_target[row, len(prompt) : end], segments[row, :end] = prompt + own, True, 0
        return answers

    rows, settings = [{"prompt": text} for text, _, _ in TRIPLES], options | {"per_device_train_batch_size": 4}
    other = their_trainer("Distillation", folders[0], rows, settings, teacher_model=theirs(folders[1]))
    other._generate_single_turn = answer
    wanted, gradients = their_steps(other)
    model, teacher = map(moe_jax.load, folders)
    trainer = train.Distillation(model, sgd(), teacher, remat=False, **options, **ours)
    check_figures(trainer.step(ids, loss_mask=is_target, segment_ids=segments), wanted, ["loss"])
    check_gradients(trainer, gradients, tmp_path / "gradient")
