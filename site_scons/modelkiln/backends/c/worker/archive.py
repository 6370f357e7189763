"""Writes a schedule as a static library: the runtime, one object of tables, kernels and weights, and a few more.

Those few are kernels that call libm. They stay object files, for the user's linker to finish.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from modelkiln.backends.c.header import literal
from modelkiln.backends.c.interface import NO_VARIANT, NULL_POINTER, Interface
from modelkiln.backends.c.worker.cpu_needs import Need
from modelkiln.backends.c.worker.layout import Layout, Shared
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


class Variant(NamedTuple):
    schedule: Schedule
    interface: Interface
    layout: Layout


class Archive:
    """A model with no variants is a list of one."""

    def __init__(self, variants: Sequence[Variant], shared: Shared, machine: str) -> None:
        self._variants, self._interface, self._shared, self._machine = variants, variants[0].interface, shared, machine
        # The C expression for each kernel's address, by its code.
        self._addresses: dict[bytes, str] = {}
        self._code, self._objects = bytearray(), dict[str, Object]()
        for step in (step for variant in variants for step in variant.schedule.steps):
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
        model.fill(_WEIGHT_SECTIONS[self._machine], Contents(self._shared.weights.size, self._shared.weights.pieces()))
        kernels = {f"kernel{number}.o": each for number, each in enumerate(self._objects.values())}
        with path.open("wb") as file:
            objects.write_archive(file, {"runtime.o": runtime, **kernels, "model.o": model})

    def _tables(self, needs: Sequence[Need]) -> str:
        steps = [step for variant in self._variants for step in variant.schedule.steps]
        widest = max((len(step.arguments) + 1 + step.load.is_program for step in steps), default=1)
        common = [widest, len(needs), max(link.most_threads(each.schedule) for each in self._variants)]
        common += [self._shared.weights.size, max(each.layout.memory_size for each in self._variants)]
        models = [self._model(each, [*common, self._shared.state_size]) for each in self._variants]
        # Both sections are filled after the compile, so that clang never holds the weights.
        sections = f""".pushsection {_KERNEL_SECTION}, "ax"; .balign {link.code_alignment(self._machine)}; kernels:
.popsection; .pushsection {_WEIGHT_SECTIONS[self._machine]}, "a"; .balign {ALIGNMENT}; weights: .popsection"""
        return f"""{_model_h(self._interface.name)}
__asm__({literal(sections)});
#pragma GCC visibility push(hidden)
extern const char {", ".join(f"{symbol}[]" for symbol in ["kernels", "weights", *self._objects])};
#pragma GCC visibility pop
static void copy(char *to, char *from, char *size) {{ __builtin_memmove(to, from, (Size)size); }}
static void call_wide(const void *kernel, char *const *a) {{
  ((void (*)({", ".join(["char *"] * widest)}))kernel)({", ".join(f"a[{i}]" for i in range(widest))});
}}
static const Need needs[] = {_array(needs)};
static const Model models[] = {_array(models)};
"""

    def _model(self, variant: Variant, common: Sequence[int]) -> list[object]:
        """The fields of model.h's `Model`."""
        (schedule, interface, layout), steps = variant, variant.schedule.steps
        arguments = [_arguments(step, layout) for step in steps]
        ports = zip((port.size for port in interface.parameters), layout.copies, layout.alignments, strict=True)
        rows = [
            (self._addresses.get(step.code or step.object_file or b"", "copy"), len(own), link.parts_of(step))
            for step, own in zip(schedule.steps, arguments, strict=True)
        ]
        tables = {"Port": ports, "Step": rows, "Argument": (each for own in arguments for each in own)}
        counts = [len(interface.having("input")), len(interface.parameters), len(steps), sum(map(len, arguments))]
        literals = (f"(const {kind}[]){_array(table)}" for kind, table in tables.items())
        return [
            *literals,
            "needs",
            "weights",
            "call_wide",
            *counts,
            *common,
            layout.refusal_place,
            interface.earlier_refusals,
        ]

    def _functions(self, paired_create: str) -> str:
        """The functions that the header declares."""
        interface, name = self._interface, self._interface.name
        pointers = [f"p{index}" for index, _ in enumerate(interface.parameters)]
        errors = "".join(
            f"  if (status == {status}) return {literal(text)};\n" for status, text in interface.errors.items()
        )
        count, is_varied = len(self._variants), bool(interface.variant)
        parameter, variant = (", int variant", "variant") if is_varied else ("", "0")
        is_unknown = f"(unsigned){variant} >= {count}"
        state = "".join(
            f"char *{name}_state_{ports[0].identifier}(Instance *self{parameter}) {{\n"
            f"  static const Size places[] = {{{', '.join(str(self._shared.place_of(port)) for port in ports)}}};\n"
            f"  return {is_unknown} ? 0 : NAMED(memory)(self) + places[{variant}];\n}}\n"
            for ports in zip(*(each.interface.having("state") for each in self._variants), strict=True)
        )
        # Protected: a shared object exports them, yet never calls another one's library of the same name.
        return f"""
#pragma GCC visibility push(protected)
Instance *{name}_create(int threads) {{ return NAMED(create)(models, {count}, threads); }}
Instance *{paired_create}(int threads) __attribute__((alias("{name}_create")));
int {name}_run({", ".join([f"Instance *self{parameter}", *(f"char *{pointer}" for pointer in pointers)])}) {{
  char *const given[] = {{{", ".join([*pointers, "0"])}}};
  return {is_unknown} ? {NO_VARIANT} : NAMED(run)(self, {variant}, given);
}}
const char *{name}_error(int status) {{
{errors}  return status ? "unknown status" : "success";
}}
void {name}_reset(Instance *self) {{ NAMED(reset)(self); }}
void {name}_destroy(Instance *self) {{ NAMED(destroy)(self); }}
{state}"""


def _arguments(step: Step, layout: Layout) -> list[tuple[int | str, int]]:
    places = ((layout.places[argument.buffer], argument.offset) for argument in step.arguments)
    size = [("NUMBER", step.copied)] if step.copied else []
    return [*((place.base, place.offset + offset) for place, offset in places), *size]


def _array(rows: Iterable[Iterable[object]]) -> str:
    """An initializer. It ends with a row of zeros, because C has no empty array."""
    return "{\n" + "".join(f"  {{{', '.join(map(str, row))}}},\n" for row in rows) + "  {0}}"
