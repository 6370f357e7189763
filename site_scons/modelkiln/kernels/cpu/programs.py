"""A linked loop as a kernel, and the kernel that takes one result out of the loop's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from modelkiln.kernels.kernel import Kernel, Load, Shape, name_of

_PART = "for (long i = 0; i < SIZE; i++) ((char *)out)[i] = memory[OFFSET + i];"


@dataclass(frozen=True, eq=False)
class Program(Kernel):
    """A kernel whose text only holds finished machine code. So it is cached and cross-built as any other is."""

    offered: Load = field(default_factory=Load)

    @property
    def load(self) -> Load:
        return self.offered

    def source(self, tuned: Mapping[str, int] | None = None) -> str:
        return self.body


def loop(code: Mapping[str, bytes], memory: int, steps: int, load: Load) -> Kernel:
    """`code` has the program for each architecture, such as "arm64,cortex-a76". The output is the loop's memory."""
    name, texts = name_of("loop", steps, memory), []
    for architecture, program in code.items():
        words = memoryview(program + bytes(-len(program) % 8)).cast("Q")
        texts.append(
            f"#if{'' if architecture.startswith('arm64') else 'n'}def __aarch64__\n"
            f'__asm__(".text; .globl {name}; {name}: .quad {",".join(map(str, words))}");\n#endif\n'
        )
    return Program(name, "".join(texts), (memory,), "uint8", {}, {}, offered=load)


def part(offset: int, size: int, shape: Shape, dtype: str) -> Kernel:
    """`size` bytes of a loop's memory, as a tensor."""
    return Kernel(name_of("result", size), _PART, shape, dtype, {"memory": "uint8"}, {"OFFSET": offset, "SIZE": size})
