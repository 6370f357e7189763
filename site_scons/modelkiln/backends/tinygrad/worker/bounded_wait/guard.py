"""The C expression that takes the place of a wait loop's condition.

It makes raw system calls, because tinygrad's loader cannot link a call into libc that lies over 2 GiB away.
It prints nothing, because a write to a full pipe would be one more wait without end.
"""

import re
from string import Template

from modelkiln.backends.tinygrad.constants import EXIT_CLOCK_FAILED, EXIT_DEADLINE

_SYSTEM_CALLS = {
    "x86_64": Template(
        '__asm__ volatile("syscall" : "=a"(result) : "a"(${number}L), "D"((long)($first)), "S"($second)'
        ' : "rcx", "r11", "memory");'
    ),
    "arm64": Template(
        '{ register long x8 __asm__("x8") = $number, x0 __asm__("x0") = $first, x1 __asm__("x1") = (long)$second;'
        ' __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1) : "memory"); result = x0; }'
    ),
}
_CLOCK_GETTIME = {"x86_64": 228, "arm64": 113}
_EXIT_GROUP = {"x86_64": 231, "arm64": 94}
_CLOCK_MONOTONIC = 1
ARCHITECTURES = tuple(_SYSTEM_CALLS)

# DEADLINE is 0 between waits and all ones once the time is up. The exit comes one poll after that, so a signal that
# arrives while the clock is being read, or while the process is stopped, still counts.
_GUARD = Template("""({ /* bounded wait, version 1: $nanoseconds ns */
  _Bool waiting = CONDITION;
  if (!waiting) DEADLINE = 0;
  else {
    long result, now[2], status = $exit_deadline;
    if (DEADLINE != ~0ul) {
      $read_clock
      status = result ? $exit_clock_failed : 0;
    }
    if (status) { $exit __builtin_trap(); }
    unsigned long elapsed = now[0] * 1000000000ul + now[1];
    if (!DEADLINE) DEADLINE = elapsed + ${nanoseconds}ul;
    else if (elapsed >= DEADLINE) DEADLINE = ~0ul;
  }
  waiting; })""")
_HEADING = re.compile(r"\(\{\{ /\* bounded wait, version 1: (\d+) ns \*/")


def guard_text(architecture: str, nanoseconds: int) -> str:
    """A `str.format` template: {0} is the loop's own condition, {1} a 64-bit variable that starts at 0."""
    call = _SYSTEM_CALLS[architecture]
    text = _GUARD.substitute(
        nanoseconds=nanoseconds,
        exit_deadline=EXIT_DEADLINE,
        exit_clock_failed=EXIT_CLOCK_FAILED,
        read_clock=call.substitute(number=_CLOCK_GETTIME[architecture], first=_CLOCK_MONOTONIC, second="now"),
        exit=call.substitute(number=_EXIT_GROUP[architecture], first="status", second="0L"),
    )
    return text.replace("{", "{{").replace("}", "}}").replace("CONDITION", "{0}").replace("DEADLINE", "{1}")


def guard_nanoseconds(text: object) -> int | None:
    """The timeout of a guard that `guard_text` wrote, or None for any other text."""
    if not isinstance(text, str) or (heading := _HEADING.match(text)) is None:
        return None
    nanoseconds = int(heading[1])
    return nanoseconds if any(text == guard_text(name, nanoseconds) for name in ARCHITECTURES) else None
