"""Renders the Helm chart."""

import json
import subprocess
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/tandem"

Json = Any


def run(*command: str | Path, given: str | None = None) -> str:
    """What a command prints. If it fails, the error has all that it said."""
    done = subprocess.run(
        command, input=given, capture_output=True, text=True, timeout=300, check=False
    )
    if done.returncode:
        raise RuntimeError(
            f"{command[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout


def values_flags(example: str | None) -> list[str]:
    """For one of the values files, and then more values from standard input."""
    return [
        *([f"--values={CHART}/values-{example}.yaml"] if example else []),
        "--values=-",
    ]


def merged(*layers: Json) -> Json:
    """As Helm merges values: maps key by key, and otherwise the last wins."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            is_map = isinstance(value, dict)
            result[key] = merged(result.get(key, {}), value) if is_map else value
    return result


def platform_values(*changes: Json) -> Json:
    text = (ROOT / "tests/deploy/platform-values.yaml").read_text()
    return merged(yaml.safe_load(text), *changes)


def objects(manifest: str) -> list[Json]:
    return [each for each in yaml.safe_load_all(manifest) if each]


def render(
    example: str | None, values: Json = None, release: str = "tandem"
) -> list[Json]:
    command = [
        "helm",
        "template",
        release,
        str(CHART),
        "--namespace=shop",
        *values_flags(example),
    ]
    return objects(run(*command, given=json.dumps(values or {})))


def of_kind(rendered: list[Json], *kinds: str) -> dict[str, Json]:
    return {
        each["metadata"]["name"]: each for each in rendered if each["kind"] in kinds
    }


def workloads(rendered: list[Json]) -> dict[str, Json]:
    return of_kind(rendered, "Deployment", "StatefulSet", "Job")


def selects(selector: Json, labels: dict[str, str]) -> bool:
    """For the selectors that the chart uses, whose only operator is In."""
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(term["key"]) in term["values"]
        for term in selector.get("matchExpressions", [])
    )
