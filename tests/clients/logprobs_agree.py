"""Scores texts with a published model, through Tandem and through transformers in fp32.

Fails if the log-probabilities of their tokens differ by more than 0.05 nats on average.
"""

import argparse
import json
import sys
import urllib.request
from pathlib import Path

import torch
import transformers
from served import completions_url

ROOT = Path(__file__).parents[2]
# Prose, legal text and code.
TEXTS = ["tests/fixtures/texts/prose.txt", "LICENSE", "tests/fixtures/texts/code.txt"]
TOKENS = 400
LIMIT = 0.05


def ours(url: str, ids: list[int]) -> torch.Tensor:
    body = {"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        logprobs = json.load(response)["choices"][0]["logprobs"]["token_logprobs"]
    return torch.tensor(logprobs[1 : len(ids)])


def theirs(name: str, prompts: list[list[int]]) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    scores = []
    for ids in map(torch.tensor, prompts):
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
        scores.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)


def main(binary: str, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode((ROOT / text).read_text())[:TOKENS] for text in TEXTS]
    with completions_url(binary, name) as url:
        got = torch.cat([ours(url, ids) for ids in prompts])
    want = theirs(name, prompts)
    error = (got - want).abs()
    print(
        f"{name}, {len(want)} tokens: mean log-probability {got.mean():.4f} against "
        f"{want.mean():.4f}; error {error.mean():.4f} on average, {error.max():.3f} at most"
    )
    if error.mean() > LIMIT:
        sys.exit("the log-probabilities differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tandem program")
    parser.add_argument("model", help="a Hub id or a folder")
    arguments = parser.parse_args()
    with torch.no_grad():
        main(arguments.binary, arguments.model)
