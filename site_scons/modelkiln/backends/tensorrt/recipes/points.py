"""The shapes at which a plan is checked: each profile's min, opt and max."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from modelkiln.backends.tensorrt.recipes.profiles import POINTS, Sizes
from modelkiln.core.job import Json
from modelkiln.core.requirements import ACCURACY

LOADER = "loader"


@dataclass(frozen=True)
class Point:
    name: str
    profile: int
    shapes: dict[str, Sizes]
    # Of the shape inputs.
    values: dict[str, Sizes]
    uses_sample: bool = False


def check_names(details: Json, has_sample: bool) -> list[str]:
    """The checks that need a GPU, in order."""
    names = ["deserialize", "context", *(point.name for point in points_of(details)), *["sample"] * has_sample]
    return names + [ACCURACY] * ("quantized" in details or details.get("recorded", {}).get("accuracy", False))


def points_of(details: Json) -> list[Point]:
    fixed = {port["name"]: tuple(port["shape"]) for port in details["inputs"]}
    points = []
    for number, profile in enumerate(details["profiles"]):
        for point in POINTS:
            sizes = {name: tuple(span[point]) for name, span in profile.items()}
            values = {name: sizes.pop(name) for name in details["shape_inputs"]}
            points.append(Point(f"profile {number} {point}", number, fixed | sizes, values))
    for number, each in enumerate(details.get("recorded", {}).get("points", ()), 1):
        shapes = {name: tuple(shape) for name, shape in each["shapes"].items()}
        points.append(Point(f"recorded shapes {number}", each["profile"], shapes, {}))
    return points or [Point("outputs", 0, fixed, {})]


def usual_point(details: Json) -> Point:
    """The first profile's opt, or the shapes of a plan with no profile."""
    return next(point for point in points_of(details) if not point.name.endswith("min"))


def admits(profile: Json, sizes: Mapping[str, Sequence[int]]) -> bool:
    """Whether these shapes, or values of shape inputs, lie in a profile's ranges."""

    def is_within(given: Sequence[int], span: Json) -> bool:
        bounds = zip(span["min"], given, span["max"], strict=False)
        return len(given) == len(span["min"]) and all(low <= size <= high for low, size, high in bounds)

    return all(is_within(sizes[name], span) for name, span in profile.items() if name in sizes)
