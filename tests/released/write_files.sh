#!/bin/sh
# write_files.sh FOLDER: write one of each kind of file that users store, from the root of a release's checkout.
# A release's folder stands for what its users have, so it is never written again.
set -eu
out=$1
model="--model tests/fixtures/granite --dtype float32"
mkdir "$out"

python -m tests.released.interface > "$out/interface.json"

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
find "$out/run" -name commit_success.txt -exec sed -i "s,$PWD/,," {} +  # orbax notes where it wrote.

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
    --kernels xla pallas --output "$out/bench.json"
rm "$out/bench.png"
