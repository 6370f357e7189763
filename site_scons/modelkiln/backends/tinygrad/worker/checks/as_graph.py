"""Check the way in which `Session` calls a CUDA artifact, where one kernel starts while the one before it runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.runtime.binding import Binding
from modelkiln.backends.tinygrad.runtime.runner import call
from modelkiln.base.errors import CheckFailed
from modelkiln.oracles.calls import Call

_MOST_CALLS = 4


def require_same_bits(loaded: Mapping[Any, Any], calls: Sequence[Call], source: Path) -> None:
    """The first call goes through tinygrad and shows what to launch. So the last one repeats its inputs."""
    binding = Binding(source, loaded, {}, carries_state=False)
    for each in (*calls[:_MOST_CALLS], calls[0]):
        launched, plain = binding.call(each.inputs, None), call(loaded, each.inputs)
        for name, array in plain.items():
            if launched[name].tobytes() != array.tobytes():
                raise CheckFailed(
                    f'output "{name}" of Session differs from that of the pickle\'s own run',
                    "Nothing was published. Please report this. Meanwhile, the flag NATIVE=0 turns our kernels off",
                )
