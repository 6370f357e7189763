"""Records built artifacts as a package."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe
from modelkiln.base import chunks, signing
from modelkiln.base.documents import canonical
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import counted
from modelkiln.core import requirements, samples
from modelkiln.core.freshness import fault_in_files
from modelkiln.core.hidden import with_variables_of
from modelkiln.core.outputs import OtherOutput
from modelkiln.core.receipt import Receipt, read_receipt
from modelkiln.core.session import Session
from modelkiln.shipping.archive import MANIFEST, Entry, Refused, document, open_package
from modelkiln.shipping.packages import match, starpilot
from modelkiln.shipping.packages.check import SIGNATURE_SUFFIX, check_contents, checked_once, signing_purpose
from modelkiln.shipping.packages.imported import ImportRecipe
from modelkiln.shipping.packages.manifest import ARTIFACTS, OWN, STARPILOT, Manifest
from modelkiln.shipping.packages.stored_recipes import decode_recipe
from modelkiln.shipping.packages.writer import staged_package


def record(
    package: Path, artifacts: Sequence[Path], root: Path, session: Session, version: int = OWN, key: Path | None = None
) -> str:
    """Write the package, and return a line that says so. On any failure the earlier package stays."""
    try:
        artifacts = _with_other_outputs(artifacts)
        manifest = _manifest(package, artifacts, root, session, version, key)
        entries = signed(MANIFEST, canonical(manifest.to_json()), key)
        for path in sorted(set(artifacts)):
            for suffix, blob in manifest.files_of(path.name).items():
                opener = functools.partial(chunks.open_joined, path.with_name(path.name + suffix))
                entries.append(Entry(ARTIFACTS + path.name + suffix, blob.size, opener))
        with staged_package(package, entries, key, session) as staged:
            check_contents(staged, None)
    except Refused as cause:
        raise KilnError(f"not recorded: {cause}", "Build the artifacts for qcom again.", package) from None
    count = counted(len(manifest.artifacts), "artifact")
    summary = f"{display_path(package)}: recorded {count}, version {version}, {'signed' if key else 'not signed'}"
    return "\n".join([summary, *samples.describe_withheld(manifest.receipts)])


def is_recorded(
    package: Path, artifacts: Sequence[Path], root: Path, session: Session, version: int, key: Path | None
) -> bool:
    """Whether the package is whole, and is what `record` would write."""
    try:
        checked = checked_once(package, None, session)
        data = canonical(_manifest(package, _with_other_outputs(artifacts), root, session, version, key).to_json())
        if checked.manifest_sha256 != sha256_bytes(data):
            return False
        with open_package(package) as entries:
            found = [entry.read() for name, entry in sorted(entries.items()) if name.startswith(MANIFEST)]
        return found == [entry.read() for entry in signed(MANIFEST, data, key)]  # Ed25519 signs the same way each time
    except (KilnError, Refused, OSError):
        return False


def signed(name: str, data: bytes, key: Path | None) -> list[Entry]:
    """A document, and its signature if there is a key."""
    if key is None:
        return [document(name, data)]
    signature = signing.sign(data, signing.load_signing_key(key), signing_purpose(name))
    return [document(name, data), document(name + SIGNATURE_SUFFIX, canonical(signature))]


def recipe_in(receipt: Receipt, artifact: Path) -> TinygradRecipe:
    recipe = decode_recipe(receipt.recipe, artifact)
    recipe = recipe.first if isinstance(recipe, OtherOutput) else recipe
    recipe = recipe.original if isinstance(recipe, ImportRecipe) else recipe
    if not isinstance(recipe, TinygradRecipe):
        raise KilnError(
            f"is a {receipt.kind} file, which no build imports",
            "Package the tinygrad artifact as it was built; MODELKILN_BOUNDED_WAIT bounds its waits on either machine.",
            artifact,
        )
    return recipe


def _with_other_outputs(artifacts: Sequence[Path]) -> list[Path]:
    """The files of one run are imported together, so a package holds them all."""
    found = list(artifacts)
    for path in artifacts:
        chunks.parts(path)
        recipe = recipe_in(read_receipt(path), path)
        found += [recipe.output, *recipe.other_outputs]
    return list(dict.fromkeys(found))


def _manifest(
    package: Path, artifacts: Sequence[Path], root: Path, session: Session, version: int, key: Path | None
) -> Manifest:
    required = (requirements.required_to_sign if key else requirements.required_by)(session.variables)
    receipts = {path: _receipt(path, package, required, session) for path in dict.fromkeys(artifacts)}
    by_name: dict[str, Path] = {}
    for path in receipts:
        if (other := by_name.setdefault(path.name.casefold(), path)) != path:
            raise KilnError(f"a package goes by file names, and {display_path(other)} has this one", "Rename it.", path)
    return _starpilot(receipts, root, session) if version == STARPILOT else _own(receipts, root)


def _receipt(artifact: Path, package: Path, required: Sequence[str], session: Session) -> Receipt:
    chunks.parts(artifact)
    receipt = read_receipt(artifact)
    recipe = recipe_in(receipt, artifact)
    if not recipe.target.is_for_comma:
        raise KilnError(f"was built for {recipe.target.name}", "Build it with MODELKILN_TARGET=qcom.", artifact)
    if artifact.resolve().is_relative_to(package.resolve()):
        raise KilnError("lies inside the package, which recording replaces", "Name another package.", artifact)
    if fault := fault_in_files(artifact, receipt, session):
        raise KilnError(f"does not match its receipt: {fault}", "Build it again.", artifact)
    if failed := [check.name for check in receipt.checks if check.status == "failed"]:
        raise KilnError(f"failed its {failed[0]} check", "Build it again.", artifact)
    requirements.enforce(required, receipt, artifact)
    return samples.as_shipped(dataclasses.replace(receipt, signer=""), session.variables)


def _own(receipts: Mapping[Path, Receipt], root: Path) -> Manifest:
    inside = {path.name: path.relative_to(root).as_posix() for path in receipts if path.is_relative_to(root)}
    by_name = {path.name: receipt for path, receipt in receipts.items()}
    return Manifest(OWN, {name: receipt.artifact for name, receipt in by_name.items()}, by_name, inside)


def _starpilot(receipts: Mapping[Path, Receipt], root: Path, session: Session) -> Manifest:
    """A version 1 manifest. It hashes today's checkout, so each artifact must be up to date."""
    wanted = {path.name: match.wanted_by(recipe_in(receipt, path), session) for path, receipt in receipts.items()}
    for path, receipt in receipts.items():
        match.require_match(path.name, receipt, wanted[path.name], {}, with_variables_of(receipt, session))
    tree, *others = {each.tree.folder for each in wanted.values()}
    if others:
        raise Refused("the artifacts come from two compiler trees, and version 1 holds one")
    models = [source for each in wanted.values() for source in starpilot.scripted_sources(each)]
    return Manifest(
        STARPILOT,
        {path.name: receipt.artifact for path, receipt in receipts.items()},
        sources=starpilot.checkout_sources(root, tree, models, session),
        commands={name: starpilot.command_for(each, root) for name, each in wanted.items()},
    )
