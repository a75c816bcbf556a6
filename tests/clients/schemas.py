"""Asks a real model for answers under a sample of a folder's JSON schemas.

Fails unless 98% are accepted without `strict`, and every finished answer under `strict` validates.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema
import openai
import referencing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_ACCEPTED = 0.98


def read_json(text: str | bytes) -> Any:
    """With exact fractions, since 0.3 is a multiple of 0.1 and the nearest float is not."""
    return json.loads(text, parse_float=Decimal)


def first_error(file: Path, answer: str) -> str | None:
    schema = read_json(file.read_bytes())
    draft = jsonschema.validators.validator_for(schema)
    # An empty registry keeps it from fetching other documents.
    validator = draft(
        schema, format_checker=draft.FORMAT_CHECKER, registry=referencing.Registry()
    )
    errors = validator.iter_errors(read_json(answer))
    return next((str(error.message) for error in errors), None)


def ask(client: openai.OpenAI, file: Path, strict: bool) -> Any:
    """The choices, or the refusal."""
    schema = json.loads(file.read_bytes())
    form: Any = {"name": "answer", "schema": schema, "strict": strict}
    try:
        return client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": "Write a short example, as JSON."}],
            response_format={"type": "json_schema", "json_schema": form},
            max_tokens=400 if strict else 1,
            n=2 if strict else 1,
            seed=1,
        ).choices
    except openai.BadRequestError as error:
        return error


def outcomes(client: openai.OpenAI, file: Path) -> list[str]:
    loose = ask(client, file, strict=False)
    if isinstance(loose, Exception):
        print(f"{file} is refused: {loose}")
        return ["refused"]
    strict = ask(client, file, strict=True)
    if isinstance(strict, Exception) and "set strict to false" in str(strict):
        return ["accepted"]
    if isinstance(strict, Exception):
        print(f"{file} fails: {strict}")
        return ["accepted", "failed"]
    found = ["accepted", "accepted under strict"]
    for choice in strict:
        if choice.finish_reason != "stop":
            found.append("cut off")
        elif error := first_error(file, choice.message.content):
            print(f"{file} has an invalid answer: {error}")
            found.append("invalid")
        else:
            found.append("valid")
    return found


def count(binary: str, files: list[Path]) -> Counter[str]:
    up = ["env", "TANDEM_LOG=warn", binary, "up", "--model", MODEL]
    up += ["--prefill", "0", "--draft", "none"]
    ports = ["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]
    with subprocess.Popen([*up, *ports], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            [address] = re.findall(r"HTTP at (\S+)", server.stdout.readline())
            client = openai.OpenAI(
                base_url=f"http://{address}/v1",
                api_key="-",
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
            with ThreadPoolExecutor(16) as pool:
                results = pool.map(lambda file: outcomes(client, file), files)
                return Counter(outcome for found in results for outcome in found)
        finally:
            server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path, help="with a schema in each .json file")
    parser.add_argument("--sample", type=int, default=300)
    arguments = parser.parse_args()
    files = sorted(arguments.folder.rglob("*.json"))
    if len(files) < arguments.sample:
        sys.exit(f"{arguments.folder} has {len(files)} schemas; lower --sample")
    counts = count(arguments.binary, random.Random(1).sample(files, arguments.sample))
    print(f"Of {arguments.sample} among {len(files)} schemas: {dict(counts)}")
    is_accepted = counts["accepted"] >= LEAST_ACCEPTED * arguments.sample
    is_right = counts["valid"] and not counts["invalid"] and not counts["failed"]
    sys.exit(0 if is_accepted and is_right else 1)
