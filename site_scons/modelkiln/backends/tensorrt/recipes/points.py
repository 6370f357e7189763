"""The shapes at which a plan is checked: each profile's min, opt and max."""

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
    return names + [ACCURACY] * ("quantized" in details)


def points_of(details: Json) -> list[Point]:
    fixed = {port["name"]: tuple(port["shape"]) for port in details["inputs"]}
    points = []
    for number, profile in enumerate(details["profiles"]):
        for point in POINTS:
            sizes = {name: tuple(span[point]) for name, span in profile.items()}
            values = {name: sizes.pop(name) for name in details["shape_inputs"]}
            points.append(Point(f"profile {number} {point}", number, fixed | sizes, values))
    return points or [Point("outputs", 0, fixed, {})]
