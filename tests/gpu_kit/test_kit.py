"""The GPU kit as `make gpu-kit` writes it, on a machine that has nothing else.

It needs root, for the namespaces. TEST_KIT names the kit's folder, and TEST_PYTHON a
Python with PyTorch and transformers.
"""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

BUILT = Path(os.environ["TEST_KIT"]).resolve()
STAGES = ["kernels", "serving", "nccl", "timings", "sanitizer", "tensor-cores"]


@pytest.fixture
def kit(tmp_path):
    """A copy in an empty folder, beside an empty home."""
    (tmp_path / "home").mkdir()
    return shutil.copytree(BUILT, tmp_path / "the kit")


def run(kit, *flags, path="/usr/bin:/bin", setup="true"):
    """Runs it with only loopback, no model cache and none of the caller's variables."""
    isolated = f'ip link set lo up && {setup} && exec env -i "$@"'
    variables = [f"HOME={kit.parent / 'home'}", f"PATH={path}"]
    command = ["unshare", "--net", "--mount", "sh", "-c", isolated, "sh", *variables]
    command += ["./run", *flags, "--out", "report"]
    done = subprocess.run(
        command, cwd=kit, capture_output=True, text=True, timeout=3600, check=False
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert not list((kit.parent / "home").glob(".cache/huggingface/**/*.*"))
    for file in (kit / "report").iterdir():
        assert file.stat().st_size <= 16 << 20
        for private in (str(kit.parent), str(BUILT.parent), socket.gethostname()):
            assert file.suffix == ".safetensors" or private not in file.read_text()
    summary = json.loads((kit / "report/summary.json").read_text())
    return summary, {stage["name"]: stage for stage in summary["stages"]}


def test_it_is_under_45_mib():
    size = sum(file.stat().st_size for file in BUILT.rglob("*") if file.is_file())
    print(f"{size / (1 << 20):.1f} MiB")
    assert size < 45 << 20


def test_a_rehearsal_runs_all_but_nvidias_tools(kit):
    python = shutil.which(os.environ["TEST_PYTHON"])
    summary, stages = run(kit, "--rehearse", "--python", python)
    assert summary["rehearsal"] == "emulated_gpu" and summary["problems"] == []
    assert list(stages) == STAGES
    not_passed = {"sanitizer": "skipped", "nccl": "partial"}
    for name, stage in stages.items():
        assert stage["status"] == not_passed.get(name, "passed")
    left = [check for check in stages["nccl"]["checks"] if check["status"] != "passed"]
    assert [check["name"] for check in left] == ["tensor parallelism over NCCL"]
    assert stages["serving"]["checks"][0]["message"].startswith("streamed 3 answers")

    # PyTorch has timed every step that Tandem has timed in bf16.
    checks = stages["timings"]["checks"]
    figures = {
        figure["name"] for check in checks for figure in check.get("figures", [])
    }
    steps = {n for n in figures if n.startswith("step, bf16") and "int8" not in n}
    assert steps and {f"PyTorch: {name}" for name in steps} <= figures


def test_with_no_compiler_and_no_python_it_rehearses_on_the_cpu(kit):
    bare = kit.parent / "bin"
    bare.mkdir()
    for name in ("dirname", "realpath"):
        (bare / name).symlink_to(shutil.which(name))
    summary, stages = run(kit, "--rehearse", path=bare)
    assert summary["rehearsal"] == "cpu" and list(stages) == STAGES
    assert stages["serving"]["checks"][0]["message"].startswith("streamed 3 answers")
    lacking = "\n".join(summary["could_not_run"])
    for name in ("transformers", "over NCCL", "PyTorch", "memcheck", "ncu", "mma"):
        assert name in lacking


def test_a_driver_that_is_mounted_as_on_gke_and_a_toolkit_are_found(kit):
    # The emulator stands in for both, so this is no rehearsal to the kit.
    lines = [
        "mount -t tmpfs none /usr/local",
        "mkdir -p /usr/local/nvidia/lib64 /usr/local/cuda",
        "cp emulator/cuda/libcuda.so /usr/local/nvidia/lib64/libcuda.so.1",
        'ln -s "$PWD/emulator/nvrtc" /usr/local/cuda/lib64',
        'set -- STAND_IN_GPUS=90:2:81920 STAND_IN_MODULES="$PWD" "$@"',
    ]
    summary, stages = run(kit, "--stage", "tensor-cores", setup=" && ".join(lines))
    assert summary["rehearsal"] is None and stages["tensor-cores"]["status"] == "passed"
