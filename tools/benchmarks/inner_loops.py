"""python -m tools.benchmarks.inner_loops: llvm-mca's estimate of each product's inner loop, for CPUs that we lack.

It models the processor's pipelines, and no cache or memory. So it shows a poor loop, and does not predict a run time.
"""

import re
import subprocess

from modelkiln.compiler.ir import Value
from modelkiln.kernels.cpu import dots, gathered, low_bit, product
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Kernel
from modelkiln.kernels.machine import Machine
from modelkiln.kernels.packing import for_product
from modelkiln.kernels.window import Window

# For each of our names, the CPU as LLVM knows it.
CPUS = {
    "cortex-a53": "cortex-a53",
    "cortex-a55+dotprod": "cortex-a55",
    "cortex-a72": "cortex-a72",
    "cortex-a76": "cortex-a76",
    "x86-64-v4+vnni": "icelake-server",
}
ROWS, DEPTH, CHANNELS = 120, 2048, 256
# The multiply-adds in each instruction, for 128 bits.
_PRODUCTS = {"fmla": 4, "vfmadd": 4, "smlal": 4, "sdot": 16, "vpdpbusd": 16, "vpdpwssd": 8}


def kernels(machine: Machine) -> dict[str, Kernel]:
    floats = Value(for_product(machine, (DEPTH, CHANNELS), (0, 1)).packed_shape((DEPTH, CHANNELS)), "float32")
    width, rows, sizes = gathered.panel_width(machine, CHANNELS, ROWS), (1, 1, ROWS, DEPTH), (CHANNELS, Window())
    dot, form = dots.of_bytes(machine, width), low_bit.form_for(machine, ROWS, 4, 32, may_round=True)
    steps = Value((1, CHANNELS // width, DEPTH // dot.run, width, dot.run), "int8")
    scales = Value((CHANNELS // form.panel, DEPTH // 32, form.panel), "float32")
    found = {
        "float32": product.multiply(machine, (ROWS, DEPTH), floats, CHANNELS, Epilogue()),
        "int8": gathered.integer_product(machine, dot, Value(rows, "uint8"), steps, *sizes, Epilogue(), ()),
        "int4": low_bit.multiply(machine, form, ROWS, CHANNELS, scales, False, Epilogue()),
    }
    if machine.multiplies_float16:
        halves = Value((1, CHANNELS // 32, DEPTH, 32, 1), "float16")
        found["float16"] = gathered.float16_product(machine, Value(rows, "float32"), halves, *sizes, Epilogue())
    return found


def estimate(kernel: Kernel, cpu: str) -> str:
    """The multiply-adds in a cycle, and their share of what the loop's multiplies alone would reach."""
    triple, flag = ("aarch64", "-mcpu") if cpu.startswith("cortex") else ("x86_64", "-march")
    command = [
        "clang",
        "-S",
        "-O2",
        "-ffreestanding",
        f"--target={triple}-none-elf",
        f"{flag}={cpu}",
        "-xc",
        "-",
        "-o-",
    ]
    listing = subprocess.run(command, input=kernel.source(), text=True, capture_output=True, check=True).stdout
    multiply = re.compile(rf"^\s+({'|'.join(_PRODUCTS)}).*$", re.MULTILINE)
    loop = max(
        re.split(r"(?m)^\.LBB.*$|^\s+(?:b\.\w+|j\w+)\s.*$", listing), key=lambda part: len(multiply.findall(part))
    )
    products = list(multiply.finditer(loop))
    count = len(products) * _PRODUCTS[products[0][1]] * (4 if triple == "x86_64" else 1)
    count *= 2 if kernel.name.startswith("float16") else 1
    if kernel.name.startswith("int4") and products[0][1] == "sdot":
        count //= 2  # each product takes two planes of bytes

    def cycles(text: str) -> float:
        command = ["llvm-mca", f"-mtriple={triple}", f"-mcpu={cpu}", "-iterations=100"]
        report = subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout
        return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 100

    whole, alone = cycles(loop), cycles("\n".join(each[0] for each in products))
    return f"{count / whole:.1f} ({min(alone / whole, 1):.0%})"


def main() -> None:
    kinds = ("float32", "float16", "int8", "int4")
    print(f"| CPU | {' | '.join(kinds)} |\n{'|---' * 5}|")
    for name, cpu in CPUS.items():
        found = kernels(Machine.cpu(name))
        print(f"| `{name}` | {' | '.join(estimate(found[kind], cpu) if kind in found else '' for kind in kinds)} |")


if __name__ == "__main__":
    main()
