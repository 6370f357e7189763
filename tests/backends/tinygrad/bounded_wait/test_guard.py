"""The hardened fence's own machine code, against a scripted clock and on aarch64."""

import dataclasses
import pickle
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import need

HERE = Path(__file__).parent


def hardened_fence(hcq, seconds, architecture=None):
    from modelkiln.backends.tinygrad.worker.bounded_wait.loops import with_deadline

    entry = pickle.loads((hcq / "original.pkl").read_bytes())["run"].captured._linear.src[0]
    assert entry.arg.name == "hcq_fence"
    program = entry.src[0].src[0]
    target = dataclasses.replace(program.arg.target, arch=architecture or program.arg.target.arch)
    program = program.replace(arg=dataclasses.replace(program.arg, target=target))
    return with_deadline(program, int(seconds * 1e9)).src[-1].arg


@pytest.fixture(scope="module")
def scripted(hcq, tmp_path_factory):
    need(shutil.which("clang"), "needs clang")
    folder = tmp_path_factory.mktemp("clock")
    (folder / "fence.o").write_bytes(hardened_fence(hcq, 3))
    subprocess.run(["clang", "-w", HERE / "scripted_clock.c", "fence.o", "-o", "fence"], cwd=folder, check=True)
    return folder / "fence"


# The first reading says 1 s, so the deadline is the fourth.
@pytest.mark.parametrize(
    ("signal_at", "fail_at", "status", "readings"),
    [(0, -1, 0, 0), (2, -1, 0, 2), (4, -1, 0, 4), (5, -1, 73, 4), (9, 1, 74, 1), (9, 3, 74, 3)],
    ids=["no wait reads no clock", "late", "at the deadline", "too late", "the clock fails", "it fails later"],
)
def test_the_outcome_for_each_clock(scripted, signal_at, fail_at, status, readings):
    ran = subprocess.run([scripted, str(signal_at), str(fail_at)], capture_output=True, timeout=60)
    assert (ran.returncode, len(ran.stdout)) == (status, readings)


@pytest.mark.parametrize("cpu", ["cortex-a75", "native"])
def test_the_aarch64_fence_under_qemu(hcq, tmp_path, cpu):
    need(shutil.which("qemu-aarch64") and shutil.which("clang"), "needs Debian's qemu-user and clang")
    (tmp_path / "fence.o").write_bytes(hardened_fence(hcq, 0.7, f"arm64,{cpu}"))
    start = [
        "clang",
        "--target=aarch64-none-elf",
        "-O1",
        "-ffreestanding",
        "-c",
        HERE / "arm64_start.c",
        "-o",
        "start.o",
    ]
    subprocess.run(start, cwd=tmp_path, check=True)
    subprocess.run(
        [sys.executable, "-m", "ziglang", "ld.lld", "start.o", "fence.o", "-o", "fence"], cwd=tmp_path, check=True
    )

    for is_signalled, status in ((False, 73), (True, 0)):
        (tmp_path / "words").write_bytes(struct.pack("<QQ", 4, 5))
        with open(tmp_path / "words", "r+b", buffering=0) as words:
            began = time.monotonic()
            with subprocess.Popen(["qemu-aarch64", tmp_path / "fence"], stdin=words, stdout=subprocess.PIPE) as process:
                try:
                    assert process.stdout.readline() == b"waiting\n"
                    if is_signalled:
                        words.write(struct.pack("<Q", 5))
                    assert process.wait(60) == status
                finally:
                    process.kill()
        assert is_signalled or time.monotonic() - began >= 0.7
