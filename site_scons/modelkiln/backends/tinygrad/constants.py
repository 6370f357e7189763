"""The names, exit codes and limits that the build, the workers and the runtime share."""

import os

from modelkiln.base.errors import KilnError

EXIT_DEADLINE, EXIT_CLOCK_FAILED = 73, 74
DEFAULT_SECONDS = 30.0
SHORTEST_SECONDS = 0.001
LONGEST_SECONDS = 86_400


def nanoseconds(seconds: object, option: str) -> int:
    """Check a deadline that the user gave as `option`."""
    if isinstance(seconds, bool) or not (
        isinstance(seconds, int | float) and SHORTEST_SECONDS <= seconds <= LONGEST_SECONDS
    ):
        raise KilnError(
            f"{option} is {seconds!r}", f"Give a number of seconds from {SHORTEST_SECONDS} to {LONGEST_SECONDS}."
        )
    return round(seconds * 1e9)


# With plain "CPU" the fence is merged into a submitter, and is not in the pickle.
RUNTIME_DEVICE = "CPU:1"


# Names the list of programs that trails each command buffer in a file.
NOTE = "program addresses, version 1"
MACHINE_CODE = "machine code"
STORED_CALLS = ".calls.npz"
# The name of a program that holds a run of CPU kernels.
JOINED = "joined_v2"
# The same in files from before threads, with the place of its table.
JOINED_V1, JOINED_V1_TABLE_AT = "joined_v1", 2048
REWRITTEN = "rewritten"
ALREADY_BOUNDED = "already bounded"
NO_HOST_LOOP = "no host loop"


def uses_hcq2() -> bool:
    return os.environ.get("HCQ2", "0") not in ("", "0")


HOST_DEVICES = frozenset({"CPU", "NPY", "PYTHON", "DISK"})
# In the scratch folder, if the oracle's calls include a sample of the user's.
HAS_SAMPLES = "has-samples"
