"""Writing a `finetune` run's data, and reading what the run wrote."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet

from tests.chats import chat

PAIRS = [("Add\n1 界", "two"), ("Hi", "Hello"), ("q", "a")]
LAYOUTS = {
    "messages": [{"messages": chat(*pair)} for pair in PAIRS],
    "strings": [{"prompt": question, "completion": answer} for question, answer in PAIRS],
    "lists": [{"prompt": chat(*pair)[:1], "completion": chat(*pair)[1:]} for pair in PAIRS],
    "alpaca": [
        {"instruction": "Add", "input": "1 界", "output": "two"},
        {"instruction": "Hi", "input": "", "output": "Hello", "history": []},
        {"instruction": "q", "output": "a", "system": None},
    ],
    "sharegpt": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
}


def save(path, rows):
    """In the format that its name says."""
    name = path.name.lower()
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)
        return path
    text = "\n".join(map(json.dumps, rows)) if ".jsonl" in name else json.dumps(rows, indent=1, ensure_ascii=False)
    if ".csv" in name or ".tsv" in name:
        keys = list({key: None for row in rows for key in row})
        table = csv.DictWriter(lines := io.StringIO(), keys, delimiter="," if ".csv" in name else "\t")
        table.writeheader()
        table.writerows({key: json.dumps(x) if isinstance(x, list) else x for key, x in row.items()} for row in rows)
        text = lines.getvalue()
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return path


def logged(run):
    """The rows of a run's log, without the timing, which alone differs between two runs."""
    rows = [json.loads(line) for line in (run / "loss.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if name != "tokens_per_second"} for row in rows]
