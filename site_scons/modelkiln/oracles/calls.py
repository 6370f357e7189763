"""The calls that a right artifact must repeat, and what rounding may do to their outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from modelkiln.core.job import Json
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.shapes import quoted
from modelkiln.oracles.parts import Layout, Part
from modelkiln.oracles.runtimes import Runtime

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Call:
    inputs: Arrays
    outputs: Arrays
    # "sample", "repeated" for a sample that steps the state, "generated", or "extra" for generated
    # inputs of an unusual range.
    origin: str = "generated"
    # Its state comes from the call before.
    follows: bool = False
    # What accuracy is measured against, where that is not `outputs`.
    baseline: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class EdgeCall:
    """A call on values such as zeros, which `style` names."""

    style: str
    inputs: Arrays
    outputs: Arrays
    # In a recording: for each arithmetic in which the call has one right answer, how far rounding moves it.
    noise: Mapping[str, Arrays] = field(default_factory=dict)


@dataclass(frozen=True)
class Expected:
    """An oracle's calls. In a call that follows another, each input in `state` is that one's `next_` output.

    `runtime` is None if no oracle is at hand. If there are no outputs either, `oracle` says why.
    """

    runtime: type[Runtime] | None
    oracle: str
    calls: list[Call]
    state: list[str] = field(default_factory=list)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    # The name of the model that gave the baselines, if one did.
    reference: str = ""
    edges: Sequence[EdgeCall] = ()

    @property
    def has_outputs(self) -> bool:
        return any(call.outputs for call in self.calls)

    def describe_calls(self, sampled_from: str = "") -> str:
        """`sampled_from` names what gave the samples, where that is not the user."""
        origins = [call.origin for call in self.calls]
        samples, count = origins.count("sample"), len(origins)
        inputs = ["the sample" if samples == 1 else f"{samples} samples"] * bool(samples)
        inputs = [f"inputs from {sampled_from}"] if inputs and sampled_from else inputs
        inputs += ["generated inputs"] * ("generated" in origins or "extra" in origins)
        state = f", with {quoted(self.state)} as state" if self.state else ""
        return f"{' and '.join(inputs)}, {count} call{'s' * (count > 1)}{state}"

    def sequences(self) -> Iterator[list[Arrays]]:
        """The inputs, in runs of calls that hand their state on."""
        starts = [number for number, call in enumerate(self.calls) if not call.follows]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            yield [call.inputs for call in self.calls[start:stop]]


@dataclass(frozen=True)
class Rounding:
    """What the oracle gave when it was run with rounding errors. Outputs that never moved are left out."""

    # For each call, the most that each element moved while every decision was held.
    noise: Sequence[Arrays]
    # For each run with free decisions, each call's outputs.
    ties: Sequence[Sequence[Arrays]] = ()
    # The axis along which an output's rows are ranked.
    ranked: Mapping[str, int] = field(default_factory=dict)


# Gives a model's rounding: briefly if its argument is true, and then perhaps less of it. None if it is not known.
Measure = Callable[[bool], Rounding | None]


def to_index(expected: Expected, roundings: Mapping[str, Rounding], store: Callable[[Arrays], Json]) -> Json:
    """Describe the calls for a file. `store` keeps arrays, in the order in which `from_index` asks for them."""
    return {
        "oracle": expected.oracle,
        "state": expected.state,
        "reference": expected.reference,
        "layouts": {name: asdict(layout) for name, layout in expected.layouts.items()},
        "calls": [[store(c.inputs), store(c.outputs), c.origin, c.follows, store(c.baseline)] for c in expected.calls],
        "roundings": {
            name: [[*map(store, found.noise)], [[*map(store, run)] for run in found.ties], found.ranked]
            for name, found in roundings.items()
        },
    }


def from_index(index: Json, load: Callable[[Json], Arrays]) -> tuple[Expected, dict[str, Rounding]]:
    calls = [Call(load(i), load(o), origin, follows, load(b)) for i, o, origin, follows, b in index["calls"]]
    roundings = {
        name: Rounding([*map(load, noise)], [[*map(load, run)] for run in ties], ranked)
        for name, (noise, ties, ranked) in index["roundings"].items()
    }
    layouts = {
        name: Layout(**{**layout, "parts": [Part(**part) for part in layout["parts"]]})
        for name, layout in index["layouts"].items()
    }
    return Expected(None, index["oracle"], calls, index["state"], layouts, index["reference"]), roundings
