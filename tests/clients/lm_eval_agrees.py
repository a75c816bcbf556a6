"""Scores small local tasks with lm-evaluation-harness, through Tandem and through transformers.

Fails unless each question gets the same verdict, and perplexity agrees to a percent.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from served import completions_url

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def questions(are_hard: bool) -> list[dict[str, Any]]:
    """Sums, and differences or else long products. The model should know some."""
    rows = []
    for a in range(3, 40, 2):
        difference = (f"{a} - {a // 3} =", a - a // 3)
        product = (f"{a * 137 + 11} * {a * 23} =", (a * 137 + 11) * a * 23)
        total = (f"{a} + {a // 3} =", a + a // 3)
        for question, result in (total, product if are_hard else difference):
            choices = [str(result + step) for step in range(-(a % 3), 3 - a % 3)]
            rows.append({"question": question, "choices": choices, "label": a % 3})
    return rows


def write_tasks(folder: Path, rows: list[dict[str, Any]]) -> list[str]:
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks: dict[str, dict[str, Any]] = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_target": "label",
            "doc_to_choice": "choices",
            "metric_list": [{"metric": "acc"}],
        },
        "answer": {
            "output_type": "generate_until",
            "doc_to_text": "1 + 1 = 2\n{{question}}",
            "doc_to_target": "{{choices[label]}}",
            "generation_kwargs": {
                "until": ["\n"],
                "max_gen_toks": 6,
                "do_sample": False,
            },
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
        },
        "read": {
            "output_type": "loglikelihood_rolling",
            "doc_to_target": "We all know that {{question}} {{choices[label]}}.",
            "metric_list": [{"metric": "byte_perplexity"}],
        },
    }
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in tasks.items():
        whole = {"task": name, "doc_to_text": "{{question}}", **common, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(whole))
    return list(tasks)


def score(folder: Path, tasks: list[str], kind: str, **arguments: Any) -> Any:
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(
        kind, arguments, tasks, task_manager=manager, device="cpu", bootstrap_iters=0
    )


def compare(ours: Any, theirs: Any) -> bool:
    agrees = True
    for task, metric in (("choose", "acc"), ("answer", "exact_match")):
        verdicts = [[s[metric] for s in run["samples"][task]] for run in (ours, theirs)]
        right = [int(sum(one)) for one in verdicts]
        print(
            f"{task}: Tandem {right[0]}, transformers {right[1]} of {len(verdicts[0])}"
        )
        # With all right or all wrong, agreement would say little.
        agrees &= verdicts[0] == verdicts[1] and 0 < right[0] < len(verdicts[0])
    a, b = (run["results"]["read"]["byte_perplexity,none"] for run in (ours, theirs))
    print(f"read: byte perplexity Tandem {a:.4f}, transformers {b:.4f}")
    return agrees and bool(abs(a / b - 1) < 0.01)


def main(binary: str, model: str, are_hard: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tasks = write_tasks(folder, questions(are_hard))
        with completions_url(binary, model) as url:
            server = {"model": model, "base_url": url, "batch_size": 8}
            ours = score(folder, tasks, "local-completions", **server)
        library = {"pretrained": model, "dtype": "float32", "batch_size": 8}
        theirs = score(folder, tasks, "hf", **library)
    if not compare(ours, theirs):
        sys.exit("the scores differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tandem program")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--hard", action="store_true", help="for a larger model")
    arguments = parser.parse_args()
    main(arguments.binary, arguments.model, arguments.hard)
