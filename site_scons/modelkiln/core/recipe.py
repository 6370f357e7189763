"""What to build. A new kind of artifact subclasses `Recipe`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from modelkiln.base.chunks import check_chunk_size
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path, stored_path
from modelkiln.core.budget import Figures, checked_budget
from modelkiln.core.codec import encode
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check, Receipt

if TYPE_CHECKING:
    from typing import Self  # a TensorRT worker may run Python 3.10, which lacks it

    from modelkiln.core.session import Session
    from modelkiln.core.workspace import Workspace


@dataclass(frozen=True)
class Resolved:
    """A recipe with the facts of this machine filled in. A backend's subclass adds what its compile needs."""

    # Named "tag name". No absolute path, timestamp or core count.
    facts: Mapping[str, str]
    # Files by a role that no checkout changes. Each becomes the fact "source <role>"; chunked files are joined.
    sources: Mapping[str, Path] = field(default_factory=dict)
    # Every root that the recipe's jobs use, by tag.
    roots: Mapping[str, Path] = field(default_factory=dict)
    # Why `update_sources` has work to do, if it has. The artifact is stale until then.
    unfinished: str = ""


R = TypeVar("R", bound=Resolved)


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC, Generic[R]):
    """A frozen description of an artifact. Making one checks its arguments and does no I/O."""

    kind: ClassVar[str]
    backend: ClassVar[str]
    # How the build's line says that `compile` ran.
    made: ClassVar[str] = "compiled"
    cacheable: ClassVar[bool] = True

    output: Path
    chunk_size: int | None = None
    # Limits by name, as core/budget.py reads them.
    budget: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_chunk_size(self.output, self.chunk_size)
        object.__setattr__(self, "budget", checked_budget(self.budget))

    @property
    def device(self) -> str | None:
        """The GPU that the recipe's jobs need, if any."""
        return None

    @property
    def shares_device(self) -> bool:
        """Whether its compile and its check can use that GPU beside others."""
        return False

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        """More files that the same compile makes; see core/outputs.py."""
        return ()

    def as_stored(self) -> "Self":
        """The recipe for a receipt, less what may be secret; see core/hidden.py."""
        return self

    @abstractmethod
    def resolve(self, session: "Session") -> R:
        """Gather the key's facts. Every build calls this, so slow answers come through `session.remember`."""

    def update_sources(self, resolved: R, work: "Workspace") -> bool:
        """Write any source that the recipe makes, such as a tuning file. True if the key may have changed."""
        return False

    def before_obtaining(self, resolved: R, work: "Workspace") -> None:
        """Run any checks that must pass before a stale artifact is fetched or compiled."""

    @abstractmethod
    def compile(self, resolved: R, work: "Workspace") -> Json:
        """Write `work.artifact` and any `work.companion(suffix)`; return the receipt's details."""

    @abstractmethod
    def verify(self, resolved: R, work: "Workspace", details: Json) -> Sequence[Check]:
        """Check `work.artifact`. A failure raises `KilnError`. May add to `details`."""

    def measure(self, artifact: Path, receipt: Receipt, work: "Workspace") -> Figures:
        """Run the artifact for its budget's memory and latency. Empty if it cannot run on this machine."""
        return {}

    def recheck(self, receipt: Receipt, work: "Workspace") -> Sequence[Check]:
        """Check a published artifact, for `modelkiln verify`. `work` holds a copy of its files."""
        resolved = self.resolve(work.session)
        for role, path in resolved.sources.items():
            if work.session.sha256(path) != receipt.key.facts.get(f"source {role}"):
                raise KilnError(
                    f"{display_path(path)} has changed since the build, so the artifact cannot be checked against it",
                    "Build again.",
                )
        return self.verify(resolved, work, dict(receipt.details))


def encode_recipe(recipe: Recipe[Any]) -> Json:
    """A recipe as its receipt stores it. Tags are class names, and paths are relative so that a checkout can move."""
    encoded: Json = encode(
        recipe.as_stored(), lambda cls: cls.__name__, lambda path: stored_path(path, recipe.output.parent)
    )
    return encoded
