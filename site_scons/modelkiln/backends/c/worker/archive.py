"""Writes a schedule as a static library: the runtime, one object of tables, kernels and weights, and a few more.

Those few are kernels that call libm. They stay object files, for the user's linker to finish.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from modelkiln.backends.c.header import literal
from modelkiln.backends.c.interface import NULL_POINTER, Interface
from modelkiln.backends.c.worker.cpu_needs import Need
from modelkiln.backends.c.worker.layout import Layout
from modelkiln.native import compilers, driver, link, objects
from modelkiln.native.objects import Contents, Object
from modelkiln.native.schedule import ALIGNMENT, Schedule, Step

_OLDEST_CPUS = {"x86_64": "x86_64,x86-64", "arm64": "arm64,generic"}
_WEIGHT_SECTIONS = {"x86_64": ".lrodata", "arm64": ".rodata.weights"}
_KERNEL_SECTION = ".text.kernels"


def runtime_text(name: str) -> str:
    """The C text of the runtime, for the library with that name."""
    return f"{_model_h(name)}{driver.POOL}{Path(__file__).with_name('runtime.c').read_text()}"


def _model_h(name: str) -> str:
    macros = f"#define NAMED(end) modelkiln_{name}_##end\n#define NULL_POINTER {NULL_POINTER}\n"
    return macros + Path(__file__).with_name("model.h").read_text()


class Archive:
    def __init__(self, schedule: Schedule, interface: Interface, layout: Layout, machine: str) -> None:
        self._schedule, self._interface, self._layout, self._machine = schedule, interface, layout, machine
        # The C expression for each kernel's address, by its code.
        self._addresses: dict[bytes, str] = {}
        self._code, self._objects = bytearray(), dict[str, Object]()
        for step in schedule.steps:
            if (binary := step.code or step.object_file) and binary not in self._addresses:
                self._addresses[binary] = self._add(binary)

    def _add(self, binary: bytes) -> str:
        if binary.startswith(objects.MAGIC):
            symbol = f"modelkiln_{self._interface.name}_kernel{len(self._objects)}"
            self._objects[symbol] = Object(bytearray(binary)).rename_export(symbol)
            return symbol
        self._code += bytes(-len(self._code) % link.code_alignment(self._machine))
        self._code += binary
        return f"kernels + {len(self._code) - len(binary)}"

    def write(self, path: Path, paired_create: str, needs: Sequence[Need]) -> None:
        texts = (runtime_text(self._interface.name), self._tables(needs) + self._functions(paired_create))
        runtime, model = (Object(bytearray(compilers.compiled(text, _OLDEST_CPUS[self._machine]))) for text in texts)
        model.fill(_KERNEL_SECTION, Contents(len(self._code), [bytes(self._code)]))
        model.fill(_WEIGHT_SECTIONS[self._machine], self._layout.weights())
        kernels = {f"kernel{number}.o": each for number, each in enumerate(self._objects.values())}
        with path.open("wb") as file:
            objects.write_archive(file, {"runtime.o": runtime, **kernels, "model.o": model})

    def _tables(self, needs: Sequence[Need]) -> str:
        interface, layout, steps = self._interface, self._layout, self._schedule.steps
        arguments = [self._arguments(step) for step in steps]
        ports = zip((port.size for port in interface.parameters), layout.copies, layout.alignments, strict=True)
        rows = [
            (self._addresses.get(step.code or step.object_file or b"", "copy"), len(own), link.parts_of(step))
            for step, own in zip(steps, arguments, strict=True)
        ]
        widest = max((len(step.arguments) + 1 + step.load.is_program for step in steps), default=1)
        counts = [len(interface.having("input")), len(interface.parameters), len(steps), sum(map(len, arguments))]
        counts += [widest, len(needs), link.most_threads(self._schedule)]
        counts += [layout.weight_size, layout.memory_size, layout.state_size, layout.refusal_place]
        # Both sections are filled after the compile, so that clang never holds the weights.
        sections = f""".pushsection {_KERNEL_SECTION}, "ax"; .balign {link.code_alignment(self._machine)}; kernels:
.popsection; .pushsection {_WEIGHT_SECTIONS[self._machine]}, "a"; .balign {ALIGNMENT}; weights: .popsection"""
        return f"""{_model_h(interface.name)}
__asm__({literal(sections)});
#pragma GCC visibility push(hidden)
extern const char {", ".join(f"{symbol}[]" for symbol in ["kernels", "weights", *self._objects])};
#pragma GCC visibility pop
static void copy(char *to, char *from, char *size) {{ __builtin_memmove(to, from, (Size)size); }}
static void call_wide(const void *kernel, char *const *a) {{
  ((void (*)({", ".join(["char *"] * widest)}))kernel)({", ".join(f"a[{i}]" for i in range(widest))});
}}
static const Port ports[] = {_array(ports)};
static const Step steps[] = {_array(rows)};
static const Argument arguments[] = {_array(each for own in arguments for each in own)};
static const Need needs[] = {_array(needs)};
static const Model model = {{ports, steps, arguments, needs, weights, call_wide, {", ".join(map(str, counts))}}};
"""

    def _arguments(self, step: Step) -> list[tuple[int | str, int]]:
        places = ((self._layout.places[argument.buffer], argument.offset) for argument in step.arguments)
        size = [("NUMBER", step.copied)] if step.copied else []
        return [*((place.base, place.offset + offset) for place, offset in places), *size]

    def _functions(self, paired_create: str) -> str:
        """The functions that the header declares."""
        interface, name = self._interface, self._interface.name
        pointers = [f"p{index}" for index, _ in enumerate(interface.parameters)]
        errors = "".join(
            f"  if (status == {status}) return {literal(text)};\n" for status, text in interface.errors.items()
        )
        state = "".join(
            f"char *{name}_state_{port.identifier}(Instance *self) {{ return NAMED(memory)(self) + {place}; }}\n"
            for port, place in zip(interface.having("state"), self._layout.state, strict=True)
        )
        # Protected: a shared object exports them, yet never calls another one's library of the same name.
        return f"""
#pragma GCC visibility push(protected)
Instance *{name}_create(int threads) {{ return NAMED(create)(&model, threads); }}
Instance *{paired_create}(int threads) __attribute__((alias("{name}_create")));
int {name}_run({", ".join(["Instance *self", *(f"char *{pointer}" for pointer in pointers)])}) {{
  char *const given[] = {{{", ".join([*pointers, "0"])}}};
  return NAMED(run)(self, given);
}}
const char *{name}_error(int status) {{
{errors}  return status ? "unknown status" : "success";
}}
void {name}_reset(Instance *self) {{ NAMED(reset)(self); }}
void {name}_destroy(Instance *self) {{ NAMED(destroy)(self); }}
{state}"""


def _array(rows: Iterable[Iterable[object]]) -> str:
    """An initializer. It ends with a row of zeros, because C has no empty array."""
    return "{\n" + "".join(f"  {{{', '.join(map(str, row))}}},\n" for row in rows) + "  {0}}"
