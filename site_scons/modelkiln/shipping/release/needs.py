"""What an artifact needs of the machine that runs it: a device, a CPU, a kind of GPU and a compiler's runtime."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from modelkiln.backends.tensorrt.runtime.packages import RTX
from modelkiln.base.documents import canonical
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.core.receipt import Receipt
from modelkiln.pickles.built_by import FilesRead, files_read
from modelkiln.shipping.release import provenance
from modelkiln.toolchain.cpu import NATIVE_LEVEL, NEEDED_CPU

# After a compute capability or a TensorRT version, this means "or later".
OR_LATER = "+"
CAPABILITY = re.compile(r"\d{1,2}\.\d")
MIXED_GPUS_FIX = "Build all for one GPU, or name each intended one with --gpu (gpus=)."
_AMPERE_OR_LATER = f"8.0{OR_LATER}"
_ID_LENGTH = 10


@dataclass(frozen=True, order=True)
class Needs:
    target: str
    device: str
    # Such as "x86_64,x86-64-v3". Empty if the receipt does not say.
    cpu: str = ""
    # NVIDIA's compute capabilities, of which one will do. Empty for other devices.
    gpus: tuple[str, ...] = ()
    # A `compiler_id`, or a TensorRT package and its version. Empty for a C library.
    compiler: str = ""

    def __str__(self) -> str:
        hardware = " or ".join(self.gpus) or (self.cpu.partition(",")[2] if self.device == "CPU" else "")
        hardware = self.cpu.partition(",")[0] if hardware == "native" else hardware
        compiler = self.compiler if self.target == "tensorrt" else self.compiler and f"tinygrad {self.compiler}"
        details = ", ".join(filter(None, [hardware, compiler]))
        return f"{self.target} ({details})" if details else self.target

    def runs_on(self, gpu: str) -> bool:
        """Whether an NVIDIA GPU of this compute capability will do."""
        least = [float(each.removesuffix(OR_LATER)) for each in self.gpus if each.endswith(OR_LATER)]
        return not self.gpus or gpu in self.gpus or any(float(gpu) >= each for each in least)

    def target_faults(self, name: str, targets: Collection[str]) -> Iterator[KilnError]:
        """Report an artifact for another target than those named, if any are."""
        yield from provenance.device_faults(name, [self.device], targets)
        yield from provenance.opencl_faults(name, self.target, self.device, targets)
        if self.device == "QCOM":
            yield from provenance.adreno_faults(name, self.target == provenance.MESA_TARGET, targets)

    def gpu_faults(self, name: str, gpus: Collection[str]) -> Iterator[KilnError]:
        """Report an artifact for other compute capabilities than those named, if any are."""
        if gpus and not any(map(self.runs_on, gpus)):
            cause = f"is for compute capability {' or '.join(self.gpus)}, not for {' or '.join(gpus)}"
            other = self.gpus[0].removesuffix(OR_LATER)
            yield KilnError(
                cause, f"Build it for that GPU. If it is meant for another machine, give --gpu {other}.", name
            )


def needs_of(receipt: Receipt) -> Needs:
    target = provenance.MESA_TARGET if provenance.built_by_mesa(receipt) else provenance.target_of(receipt)
    architecture, level = (provenance.cpu_in(receipt) or ",").split(",")[:2]
    cpu = (
        architecture and f"{architecture},{receipt.details.get(NEEDED_CPU) or receipt.details.get(NATIVE_LEVEL, level)}"
    )
    compiler = compiler_id(files_read(receipt)) if receipt.backend == "tinygrad" else ""
    gpus = re.findall(r" sm_(\d{1,2})(\d)$", receipt.key.facts.get("hardware GPU", ""))
    capabilities = [".".join(digits) for digits in gpus]
    if receipt.backend == "tensorrt":
        with contextlib.suppress(LookupError, TypeError):  # details may hold anything
            compiler, capabilities = _plan_needs(receipt)
    return Needs(target, provenance.device_in(receipt), cpu, tuple(sorted(filter(is_gpu, capabilities))), compiler)


def _plan_needs(receipt: Receipt) -> tuple[str, list[str]]:
    details, settings = receipt.details, receipt.details["settings"]
    compiler = f"{details['package']} {details['version']}{OR_LATER * bool(settings['version_compatible'])}"
    named = settings["compute_capabilities"]
    if settings["hardware_compatibility"] == "ampere_plus" or (details["package"] == RTX and not named):
        return compiler, [_AMPERE_OR_LATER]
    return compiler, [details["gpu"]["capability"] if each == "current" else each for each in named or ["current"]]


def is_gpu(text: object) -> bool:
    """Whether this can be one of `Needs.gpus`."""
    return isinstance(text, str) and CAPABILITY.fullmatch(text.removesuffix(OR_LATER)) is not None


def compiler_id(files: FilesRead) -> str:
    """A short name for the tinygrad code that a build read. Comments do not change it."""
    code = {file: digest for file, (_, digest) in files.items()}
    return sha256_bytes(canonical(code))[:_ID_LENGTH] if code else ""


def checked_gpu(text: object) -> str:
    """A compute capability as "8.9", from that or "89" or "sm_89"."""
    if not (found := re.fullmatch(r"(?:sm_?)?([3-9]|[1-9]\d)\.?(\d)", str(text).strip().lower())):
        raise KilnError(f'there is no GPU "{text!s:.40}"', "Give its compute capability, such as 8.9.")
    return f"{found[1]}.{found[2]}"


def mix_of_gpus(needs: Mapping[str, Needs]) -> str:
    """Words for artifacts that no one GPU runs. Empty if one GPU runs them all."""
    examples = {each: name for name, each in sorted(needs.items(), reverse=True) if each.gpus}
    candidates = {gpu.removesuffix(OR_LATER) for each in examples for gpu in each.gpus}
    if not examples or any(all(each.runs_on(gpu) for each in examples) for gpu in candidates):
        return ""
    return ", ".join(f"{name} is for {' or '.join(each.gpus)}" for each, name in sorted(examples.items()))
