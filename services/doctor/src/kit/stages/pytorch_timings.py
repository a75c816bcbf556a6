"""Times PyTorch at the shapes at which the GPU kit times Tandem, in bf16.

On a GPU each piece of work is replayed as a CUDA graph, so that Python's own time does
not count. Every figure is printed as a line of JSON as soon as it is measured.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

LACKS_PACKAGE = 77

try:
    import torch
    import torch.nn.functional as F
    from torch.nn.attention.bias import causal_lower_right
except ImportError as error:
    print(error)
    sys.exit(LACKS_PACKAGE)


@dataclass
class Model:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int


@dataclass
class Step:
    name: str
    sequences: int
    rows_each: int
    sampled_each: int
    context: int


def report(name: str, value: float, unit: str) -> None:
    print(json.dumps({"name": name, "value": value, "unit": unit}))


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1 / 32, 1 / 32)


def seconds(work: Callable[[], object]) -> float:
    """The median of nine runs, after a warm-up."""
    on_gpu = torch.get_default_device().type == "cuda"
    work()
    if on_gpu:
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
    times = []
    for _ in range(10):
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        else:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return float(statistics.median(times[1:]))


def seconds_each(calls: list[Callable[[], object]]) -> float:
    return seconds(lambda: [call() for call in calls]) / len(calls)


def copies(uncached_bytes: int, *shape: int) -> list[torch.Tensor]:
    """Tensors that take turns, so that none is read from a cache."""
    first = random(*shape)
    return [first.clone() for _ in range(-(-uncached_bytes // first.nbytes))]


def cache_shape(model: Model, step: Step) -> tuple[int, ...]:
    return (2, step.sequences, model.kv_heads, step.context, model.head_dim)


def attend(queries: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    sequences, _, rows, head_dim = queries.shape
    keys, values = cache
    if rows == 1:
        # The queries of one KV head, as rows that all see every key.
        grouped = queries.reshape(sequences, keys.shape[1], -1, head_dim)
        mixed = F.scaled_dot_product_attention(grouped, keys, values)
        return mixed.reshape(queries.shape)
    mask = causal_lower_right(rows, keys.shape[2])
    return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)


class Llama:
    """A Llama with random weights, fused projections and a contiguous KV cache."""

    def __init__(self, model: Model) -> None:
        self.model = model
        hidden, inner = model.hidden_size, model.intermediate_size
        queries = model.heads * model.head_dim
        qkv = queries + 2 * model.kv_heads * model.head_dim
        shapes = [
            (qkv, hidden),
            (hidden, queries),
            (2 * inner, hidden),
            (hidden, inner),
        ]
        self.layers = [[random(*s) for s in shapes] for _ in range(model.layers)]
        self.embedding = random(model.vocab_size, hidden)
        self.output = random(model.vocab_size, hidden)
        self.norm_weight = random(hidden)

    def norm(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, self.norm_weight.shape, self.norm_weight, 1e-5)

    def forward(
        self, step: Step, ids: torch.Tensor, angles: torch.Tensor, caches: torch.Tensor
    ) -> torch.Tensor:
        heads, kv_heads = self.model.heads, self.model.kv_heads
        cos, sin = angles
        x = self.embedding[ids]
        for (qkv, out, gate_up, down), cache in zip(self.layers, caches, strict=True):
            projected = F.linear(self.norm(x), qkv)
            projected = projected.unflatten(-1, (-1, self.model.head_dim))
            qk, v = projected.transpose(1, 2).split([heads + kv_heads, kv_heads], dim=1)
            low, high = qk.chunk(2, dim=-1)
            qk = qk * cos + torch.cat([-high, low], dim=-1) * sin
            cache[0, :, :, -step.rows_each :] = qk[:, heads:]
            cache[1, :, :, -step.rows_each :] = v
            mixed = attend(qk[:, :heads], cache)
            x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
            gate, up = F.linear(self.norm(x), gate_up).chunk(2, dim=-1)
            x = x + F.linear(F.silu(gate) * up, down)
        logits = F.linear(self.norm(x[:, -step.sampled_each :]), self.output)
        return logits.argmax(-1)

    def time(self, step: Step) -> float:
        ids = torch.randint(100, (step.sequences, step.rows_each))
        angles = random(2, step.rows_each, self.model.head_dim)
        caches = random(self.model.layers, *cache_shape(self.model, step))
        return seconds(partial(self.forward, step, ids, angles, caches))


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    if job["device"] != "cpu":
        if not torch.cuda.is_available():
            print("this PyTorch cannot use the GPU")
            sys.exit(LACKS_PACKAGE)
        torch.cuda.set_device(job["device"])
    torch.set_default_device(job["device"])
    torch.set_grad_enabled(False)
    print(json.dumps({"version": f"PyTorch {torch.__version__} on {job['device']}"}))
    model, uncached_bytes = Model(**job["model"]), job["uncached_bytes"]

    source = random(2 * uncached_bytes)
    copy = partial(torch.empty_like(source).copy_, source)
    rate = 2 * source.nbytes / seconds(copy) / 1e9
    report("copy bandwidth, read and written", rate, "GB/s")
    del source, copy

    for gemm in job["gemms"]:
        weights = copies(uncached_bytes, gemm["outputs"], gemm["inputs"])
        for rows in job["gemm_rows"]:
            x = random(rows, gemm["inputs"])
            each = seconds_each([partial(F.linear, x, weight) for weight in weights])
            name = f"{gemm['name']}, bf16, {rows} row{'s' if rows > 1 else ''}"
            report(name, each * 1e6, "us")
        del weights

    for step in (Step(**fields) for fields in job["attention"]):
        queries = random(step.sequences, model.heads, step.rows_each, model.head_dim)
        caches = copies(uncached_bytes, *cache_shape(model, step))
        each = seconds_each([partial(attend, queries, cache) for cache in caches])
        report(step.name, each * 1e6, "us")

    llama = Llama(model)
    for step in (Step(**fields) for fields in job["steps"]):
        try:
            report(step.name, llama.time(step) * 1e6, "us")
        except torch.OutOfMemoryError:
            print(f"too little memory for {step.name}")


if __name__ == "__main__":
    main()
