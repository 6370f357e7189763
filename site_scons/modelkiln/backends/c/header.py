"""The text of a library's header."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from modelkiln.backends.c.frames import declarations
from modelkiln.backends.c.interface import Interface, Port, identifiers
from modelkiln.base.files import sha256_bytes

_TYPES = {"float32": "float", "float64": "double", "bool": "bool", "float16": "uint16_t", "bfloat16": "uint16_t"}


def literal(text: str) -> str:
    """A C string literal in ASCII. It is safe in a comment too, and holds no trigraph."""
    plain = (0x20 <= byte < 0x7F and byte not in b"\\?*" for byte in text.encode())
    characters = (
        chr(byte) if is_plain else f"\\{byte:03o}" for byte, is_plain in zip(text.encode(), plain, strict=True)
    )
    return '"{}"'.format("".join(characters).replace('"', '\\"'))


def paired_create(variants: Sequence[Interface], frames: Mapping[str, Any]) -> str:
    """The symbol by which the header calls `create`. A library with other ports lacks it, and so does not link."""
    return f"{variants[0].name}_create_for_header_{sha256_bytes(repr((variants, frames)).encode())[:12]}"


def header(variants: Sequence[Interface], frames: Mapping[str, Any]) -> str:
    """A model with no variants has one interface. `frames` describes the inputs that take a camera's frame, by name."""
    name = (interface := variants[0]).name
    parameters = ",\n    int variant" * bool(interface.variant) + "".join(
        f",\n    {'const ' * (port.role == 'input')}{_c_type(port)} *{port.identifier}" for port in interface.parameters
    )
    ports = "\n".join(_declarations(variants, number, frames) for number, _ in enumerate(interface.ports))
    errors = "".join(f"\n *   {status:2}: {literal(text)}" for status, text in interface.errors.items())
    includes = "".join(f"#include <{file}.h>\n" for file in [*["math"] * bool(frames), "stdbool", "stdint"])
    macros = [f"{name}_{port.identifier}_SIZE".upper() for port in interface.ports if port.role != "count"]
    return f"""/* Written by modelkiln. Link with this model's static library, -lm and -pthread. */
#ifndef MODELKILN_{name}_H
#define MODELKILN_{name}_H

{includes}
#ifdef __cplusplus
extern "C" {{
#endif

/* An instance has its own memory, state and threads. All instances share the weights. */
typedef struct {name} {name};

/* A call uses up to `threads` threads, the caller included; 0 means one for each core that the caller may use.
 * On failure it returns NULL and sets errno: ENOTSUP if this CPU lacks the model's instructions, ENOMEM or EINVAL. */
{name} *{name}_create(int threads) __asm__("{paired_create(variants, frames)}");

/* Runs the model once, and allocates nothing. Arrays are dense, in C order, and may have any alignment.
 * Calls on one instance take turns. It returns 0 on success, or else:{errors} */
int {name}_run({name} *instance{parameters});

/* The text for a status that `run` has returned. */
const char *{name}_error(int status);

/* Sets the state to zeros, as it is after `create`. */
void {name}_reset({name} *instance);

/* Ends the instance's threads and frees its memory. NULL is allowed. */
void {name}_destroy({name} *instance);

#if {" || ".join(f"defined {macro}" for macro in macros)}
#error "Another header has defined one of this header's macros. Give one of the two libraries another name."
#endif

/* Each SIZE is a number of elements. */

{_enumeration(variants)}{ports}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _c_type(port: Port) -> str:
    """A float type that C lacks is passed as its bits."""
    return _TYPES.get(port.dtype, f"{port.dtype}_t" if "int" in port.dtype else "uint8_t")


def _variant_macros(variants: Sequence[Interface]) -> list[str]:
    name = variants[0].name
    return [f"{name}_{each}".upper() for each in identifiers(((v.variant, "input") for v in variants), name)]


def _enumeration(variants: Sequence[Interface]) -> str:
    if not variants[0].variant:
        return ""
    pairs = zip(_variant_macros(variants), variants, strict=True)
    rows = "".join(f"  {macro}, /* {literal(each.variant)} */\n" for macro, each in pairs)
    return f"/* The variants. A SIZE without a variant's name is the largest of all. */\nenum {{\n{rows}}};\n\n"


def _declarations(variants: Sequence[Interface], number: int, frames: Mapping[str, Any]) -> str:
    """For the port with that number."""
    name, is_varied, ports = variants[0].name, bool(variants[0].variant), [each.ports[number] for each in variants]
    port, prefix = max(ports, key=lambda each: each.size), f"{name}_{ports[0].identifier}"
    if port.role == "count":
        meaning = f"how many entries along axis {port.axis} of {literal(port.output)} are valid. The rest are zeros."
        return f"/* {port.identifier}: {meaning} */\n"
    lines = [f"/* {port.identifier}: the {port.role} {literal(port.name)}, {port.dtype} {list(port.shape)}. */"]
    named = zip((f"{macro}_{port.identifier}" for macro in _variant_macros(variants)), ports, strict=True)
    for start, own in [(prefix, port), *(named if is_varied else ())]:
        lines.append(f"#define {start.upper()}_SIZE {math.prod(own.shape)}")
        lines += [f"#define {start.upper()}_SHAPE {{{', '.join(map(str, own.shape))}}}"] * bool(own.shape)
    if port.role == "state":
        lines.append("/* Its place in the instance. It may be read or written between calls. */")
        lines.append(f"{_c_type(port)} *{name}_state_{port.identifier}({name} *instance{', int variant' * is_varied});")
    if port.role == "input" and port.name in frames:
        lines.append(declarations(prefix, frames[port.name]).strip())
    return "\n".join([*lines, ""])
