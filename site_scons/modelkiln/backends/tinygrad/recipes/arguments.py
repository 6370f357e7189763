"""The base class of the recipes that pass arguments to a user's script. Receipts hold those only by their hashes."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe
from modelkiln.backends.tinygrad.recipes.host import Host
from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256, sha256_bytes
from modelkiln.core import hidden
from modelkiln.core.job import Job, Result
from modelkiln.core.session import Session

ARGUMENT_ORDER = "order of the arguments"
ARGUMENTS_VARIABLE = "MODELKILN_ARGUMENTS"


@dataclass(frozen=True, kw_only=True)
class RecipeWithArguments(TinygradRecipe):
    # The name of the subclass's field that holds the arguments.
    arguments_field: ClassVar[str]

    # Set in a recipe from a receipt, whose `arguments_field` then holds only `_public_arguments`.
    stored_hashes: Mapping[str, str] | None = None

    @abstractmethod
    def _argument_options(self) -> Mapping[str, Any]:
        """The arguments as JSON data, by the name of the option that stands for them in the key."""

    @abstractmethod
    def _public_arguments(self) -> Any:
        """What a receipt may hold of the arguments."""

    def argument_hashes(self) -> Mapping[str, str]:
        if self.stored_hashes is not None:
            return self.stored_hashes
        return {name: _sha256(value) for name, value in self._argument_options().items()}

    def as_stored(self) -> Self:
        if self.stored_hashes is not None or (public := self._public_arguments()) == self._arguments:
            return self
        return replace(self, stored_hashes=self.argument_hashes(), **{self.arguments_field: public})

    def keep_arguments(self, session: Session) -> None:
        if self.stored_hashes is None and self._arguments:
            hidden.keep(_sha256(self.argument_hashes()), self._arguments, session)

    def with_arguments(self, session: Session) -> Self:
        """The recipe with its real arguments: from this machine's cache, or else from the variable."""
        if self.stored_hashes is None:
            return self
        fix = f"Build it here with the cache on, or set {ARGUMENTS_VARIABLE} to them as JSON, as the builder got them."
        fix += f" The receipt has {json.dumps(self._arguments)}." if self._arguments else ""
        try:
            given = hidden.recall(_sha256(self.stored_hashes), session) or json.loads(
                session.variables[ARGUMENTS_VARIABLE]
            )
            found = replace(self, stored_hashes=None, **{self.arguments_field: given})
        except KeyError:
            raise KilnError("its script's arguments are needed, and its receipt holds only their hashes", fix) from None
        except (ValueError, TypeError):
            found = None
        if found is None or found.argument_hashes() != self.stored_hashes:
            raise KilnError(f"{ARGUMENTS_VARIABLE} does not hold the arguments that built it", fix)
        return found

    def _for_users_code(self, job: Job[Result], host: Host, session: Session) -> Job[Result]:
        return replace(super()._for_users_code(job, host, session), arguments=tuple(_texts_in(self._arguments)))

    @property
    def _arguments(self) -> Any:
        return getattr(self, self.arguments_field)


def with_hashed_arguments(facts: Mapping[str, str]) -> dict[str, str]:
    """A stored key's facts as they are today. Packages from earlier releases hold the arguments in the clear."""
    return {
        name: sha256_bytes(value.encode())
        if name.startswith(("option argument", f"option {ARGUMENT_ORDER}")) and not SHA256.fullmatch(value)
        else value
        for name, value in facts.items()
    }


def _texts_in(value: Any) -> Iterator[str]:
    """Each text in JSON data, and the value of each --flag=value."""
    if isinstance(value, str):
        yield value.partition("=")[2] if value.startswith("-") else value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _sha256(value: Any) -> str:
    return sha256_bytes(json.dumps(value, sort_keys=True).encode())
