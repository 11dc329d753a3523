"""Short runs of DPO, GRPO and distillation on the real Granite, each scored on data that it did not train on.

    python benchmarks/objectives.py [dpo] [grpo] [distill]

DPO learns to prefer British spellings, and is scored on other words. Its sentences were written by a language model.
GRPO is rewarded for right and brief answers to sums. Distillation heals Granite after `surgery.py`'s pruning, on that
script's text.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax
from granite_runs import MODEL
from surgery import KEPT, loss, rows_of_text

import moe_jax
from moe_jax import train

SYSTEM = {"role": "system", "content": "Be helpful."}  # In place of Granite's own, which is long.
# Each has a word of its own, as [British|American].
SENTENCES = """\
The sky is a lovely [colour|color] today.
Our [neighbour|neighbor] keeps bees.
We met in the town [centre|center].
I did not [realise|realize] it was late.
She [travelled|traveled] by train.
The soup has a rich [flavour|flavor].
They went to the [theatre|theater].
Please [organise|organize] these files.
The flight was [cancelled|canceled].
His [behaviour|behavior] was odd.
Add one [litre|liter] of water.
I must [apologise|apologize] to you.
The team has a strong [defence|defense].
It is a great [honour|honor] to be here.
Beans are high in [fibre|fiber].
Do you [recognise|recognize] this song?
The jars are clearly [labelled|labeled].
He has a dry sense of [humour|humor].
The pool is one [metre|meter] deep.
We will [analyse|analyze] the data.
The old cat is [grey|gray].
The boats are in the [harbour|harbor].
She keeps her [jewellery|jewelry] safe.
Let me [summarise|summarize] the plan.
The can is made of [aluminium|aluminum].
Tea is my [favourite|favorite] drink.
I meant no [offence|offense].
Do not [criticise|criticize] the cook.
The view is [marvellous|marvelous].
I heard a strange [rumour|rumor].
He wore blue [pyjamas|pajamas].
We must [minimise|minimize] waste.
I am [sceptical|skeptical] of that.
The knight wore heavy [armour|armor].
Look in the [catalogue|catalog].
They [specialise|specialize] in maps.
The cottage is warm and [cosy|cozy].
It was a [labour|labor] of love.
The mood was [sombre|somber].
I want to [emphasise|emphasize] this."""
REPLY_TOKENS = 20


def finetune(rows: Sequence[dict[str, Any]], **settings: Any) -> None:
    """Run `finetune` on the rows, and print each evaluation."""

    def show(row: dict[str, Any]) -> None:
        if figures := [f"{key[5:]} {value:.3f}" for key, value in row.items() if key.startswith("eval_")]:
            print(f"  held out after {row['step']} steps: {', '.join(figures)}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        config = train.FinetuneConfig(data=data, output=Path(folder, "run"), remat=False, **settings)
        train.finetune(MODEL, config, on_row=show)


def dpo() -> None:
    def answer(sentence: str, spelling: str) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": re.sub(r"\[(.*)\|(.*)\]", spelling, sentence)}]

    prompt = [SYSTEM, {"role": "user", "content": "Write a sentence."}]
    rows = [
        {"prompt": prompt, "chosen": answer(sentence, r"\1"), "rejected": answer(sentence, r"\2")}
        for sentence in SENTENCES.splitlines()
    ]
    finetune(rows, objective="dpo", epochs=2, eval_fraction=0.3, learning_rate=3e-4, lora_targets="attention")


def right(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    """1 if the last number in the reply is the answer."""
    numbers = (re.findall(r"\d+", reply[0]["content"]) for reply in completions)
    return [float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, answer, strict=True)]


def brief(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [1 - len(ids) / REPLY_TOKENS for ids in completion_ids]


def grpo() -> None:
    sums = [divmod(int(number), 90) for number in np.random.default_rng(0).choice(90 * 90, 48, replace=False)]
    rows = [
        {"prompt": [SYSTEM, {"role": "user", "content": f"What is {a + 10} plus {b + 10}?"}], "answer": a + b + 20}
        for a, b in sums
    ]
    sizes = {"steps": 12, "batch_size": 2, "num_generations": 6, "num_generations_eval": 4, "eval_fraction": 1 / 3}
    sizes |= {"max_completion_length": REPLY_TOKENS, "seq_len": 28 + REPLY_TOKENS, "engine": {"max_batch_size": 12}}
    finetune(rows, objective="grpo", reward_funcs=[right, brief], learning_rate=5e-4, lora_targets="attention", **sizes)


def distill() -> None:
    teacher, (seen, unseen) = moe_jax.load(MODEL), rows_of_text(MODEL, 512, 8)
    held_out = unseen, rows_of_text(MODEL, 512, 36)[1]  # The rows that `surgery.py` scores, and all that there are.
    counts = sum(np.asarray(teacher(row[None], return_aux=True)[1].counts) for row in seen[:8])
    model = moe_jax.surgery.prune(teacher, np.argsort(-counts, axis=1)[:, :KEPT])
    before = [np.exp([loss(teacher, rows), loss(model, rows)]) for rows in held_out]
    train.add_lora(model, 8)
    rate = optax.linear_schedule(2e-4, 0, len(seen))
    trainer = train.Distillation(model, optax.adamw(rate), teacher, clip_norm=1.0, remat=False)
    for row in seen:
        trainer.step(row[None])
    for rows, (whole, pruned) in zip(held_out, before, strict=True):
        healed = np.exp(loss(model, rows))
        print(
            f"  perplexity of {len(rows)} held-out rows: {whole:.2f} whole, {pruned:.2f} with {KEPT} experts, and "
            f"{healed:.2f} after {trainer.steps} steps, which recovers {(pruned - healed) / (pruned - whole):.1%}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=["dpo", "grpo", "distill"])
    for part in parser.parse_args().parts or ["dpo", "grpo", "distill"]:
        print(f"{part}:", flush=True)
        start = time.process_time()
        globals()[part]()
        print(f"  It took {(time.process_time() - start) / 60:.1f} minutes of CPU time.", flush=True)
