"""Prints transformers' log-probabilities of some answers' tokens, in fp32 and bf16."""

import json
import sys
from pathlib import Path

LACKS_PACKAGE = 77

try:
    import torch
    import transformers
except ImportError as error:
    print(error)
    sys.exit(LACKS_PACKAGE)


def score(
    folder: str, answers: list[dict[str, list[int]]], dtype: torch.dtype
) -> list[float]:
    # On the CPU, so that the yardstick does not depend on the GPU under test.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    scores: list[float] = []
    for answer in answers:
        prompt, tokens = answer["prompt_token_ids"], answer["token_ids"]
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0]
        logprobs = logits[len(prompt) - 1 :].float().log_softmax(-1)
        scores += logprobs[range(len(tokens)), tokens].tolist()
    return scores


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    transformers.logging.disable_progress_bar()
    result = {
        "fp32": score(job["model"], job["answers"], torch.float32),
        "bf16": score(job["model"], job["answers"], torch.bfloat16),
        "versions": f"transformers {transformers.__version__}",
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
