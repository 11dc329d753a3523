#!/bin/sh
# write_files.sh FOLDER: write one of each kind of file that users store, from the root of a release's checkout.
# A release's folder stands for what its users have, so it is never written again.
set -eu
out=$1
model="--model tests/fixtures/granite --dtype float32"
mkdir "$out"

python -m tests.released.interface > "$out/interface.json"
python -m tests.released.server > "$out/server.json"

# A training run that was stopped after step 4 of 6, and the losses of the whole run.
cat > "$out/data.jsonl" <<'END'
{"text": "The river runs to the sea, and the sea is never full."}
{"messages": [{"role": "user", "content": "Name a river."}, {"role": "assistant", "content": "The Danube."}]}
{"token_ids": [7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20]}
{"text": "Rain falls on the hills and finds its way down again."}
END
python -m moe_jax.finetune $model --num-layers 1 --data "$out/data.jsonl" --output "$out/run" --steps 6 --save-every 2 \
    --seq-len 16 --batch-size 2 --lora-rank 2 --learning-rate 0.01
rm -r "$out/run/6"

# That run's adapter in PEFT's format, and what the model that it was exported from predicts.
python - "$out" <<'END'
import json, pathlib, sys
import moe_jax
from moe_jax import train

out, ids = pathlib.Path(sys.argv[1]), [list(range(7, 21))]
model = moe_jax.load("tests/fixtures/granite", dtype="float32", num_layers=1, adapter=out / "run")
train.export_adapter(model, out / "adapter")
(out / "adapter.json").write_text(json.dumps({"token_ids": ids, "log_probs": model.log_probs(ids).tolist()}))
END

# A run on chats, with a template that writes the date, stopped after step 2 of 4.
cat > "$out/chats.jsonl" <<'END'
{"messages": [{"role": "user", "content": "River?"}, {"role": "assistant", "content": "Rhine."}, {"role": "user", "content": "<eos>"}, {"role": "assistant", "content": "Nile."}]}
{"prompt": "Lake?", "completion": "Tahoe."}
{"instruction": "Sea?", "output": "Red."}
{"conversations": [{"from": "human", "value": "Bay?"}, {"from": "gpt", "value": "Biscay."}]}
{"prompt": "Gulf?", "completion": "Aden."}
END
python -c 'from pathlib import Path
from tests.chats import TEMPLATES, chat_model
chat_model(Path("build/chat_model"), TEMPLATES["dated"] + TEMPLATES["thinks last"], weights=True)'
python -m moe_jax.finetune --model build/chat_model --dtype float32 --num-layers 1 --data "$out/chats.jsonl" \
    --output "$out/chat_run" --steps 4 --save-every 2 --seq-len 64 --batch-size 2 --lora-rank 1 --lora-targets attention \
    --learning-rate 0.05 --accumulate 2 --balance-loss 1 --z-loss 0.1
rm -r "$out/chat_run/4"
find "$out" -name commit_success.txt -exec sed -i "s,$PWD/,," {} +  # orbax notes where it wrote.

# A batch job, and its statistics.
cat > "$out/job.jsonl" <<'END'
{"id": "a", "prompt": "Name a river.", "max_tokens": 3}
{"id": 2, "messages": [{"role": "user", "content": "Hello"}], "n": 2, "max_tokens": 4, "logprobs": 1}
{"id": 3, "token_ids": [5, 6, 7], "max_tokens": 6}
END
python -m moe_jax.generate $model --layout dep2 --seed 1 --input "$out/job.jsonl" --output "$out/results.jsonl" \
    --record-statistics "$out/statistics"
python -m moe_jax.balance plan "$out/statistics" --num-slots 10 --layer-updates-per-iter 1 --output "$out/balancer.yaml"

python -m moe_jax.bench --hidden-size 32 --intermediate-size 32 --num-experts 4 --top-k 2 --tokens 2 --repeats 1 \
    --kernels xla mosaic --output "$out/bench.json"
rm "$out/bench.png"
