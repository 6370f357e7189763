"""The gate for a shipped tree. It needs no ONNX file, GPU or build state, and unpickles nothing."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends.c.recipes.library import LibraryRecipe, unpaired_files
from modelkiln.backends.tinygrad.recipes.artifact_check import CheckRecipe, untested_files
from modelkiln.base import chunks, signing
from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.documents import read_small
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import display_path
from modelkiln.core import requirements
from modelkiln.core.pipeline import naming
from modelkiln.core.receipt import Receipt, as_built, receipt_path, weaknesses
from modelkiln.pickles.built_by import changes_in_tree
from modelkiln.pickles.scan import Scan, scan_file
from modelkiln.pickles.source import SourceTree
from modelkiln.shipping.packages.opaque import is_opaque
from modelkiln.shipping.release import additions, compatibility, integrity, manifest, provenance, required_files, triton
from modelkiln.shipping.release.needs import MIXED_GPUS_FIX, Needs, mix_of_gpus, needs_of
from modelkiln.shipping.release.survey import PLAN_SUFFIXES, artifact_name, is_compiler_tree, survey
from modelkiln.shipping.release.unpacking import unpack

ANY_TARGET = ""


@dataclass(frozen=True)
class Expectations:
    targets: Sequence[str] = ()
    # By target, with ANY_TARGET for the rest. With none, the one in the shipped tree.
    compiler_trees: Mapping[str, Path] = field(default_factory=dict)
    trusted_keys: Path | None = None
    exclude: Sequence[str] = ()
    # For a tree that ships no tinygrad.
    fallback_tree: Path | None = None
    required: Sequence[str] = ()
    # Paths below the top of the release.
    required_files: Sequence[str] = ()
    # NVIDIA's compute capabilities. If any, artifacts for other GPUs are refused.
    gpus: Sequence[str] = ()
    # For an install: the CPU, in place of this machine's.
    cpu: str | None = None
    # For an install: the interpreter whose tinygrad and TensorRT count, in place of this one.
    python: Path | str | None = None

    def tree_for(self, target: str) -> Path | None:
        return self.compiler_trees.get(target) or self.compiler_trees.get(ANY_TARGET) or self.fallback_tree


@dataclass
class Finding:
    path: Path
    kind: str = "unknown"
    devices: list[str] = field(default_factory=list)
    has_receipt: bool = False
    architecture: str = ""
    faults: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    weak: str = ""
    # Whether `modelkiln verify` has changed its checks since the build. No signature covers that.
    verified_since: bool = False


@dataclass
class Report:
    artifacts: list[Finding] = field(default_factory=list)
    # Those of the tree as a whole.
    faults: list[str] = field(default_factory=list)

    @property
    def all_faults(self) -> list[str]:
        return [*self.faults, *(fault for finding in self.artifacts for fault in finding.faults)]


def check_release(root: Path, expected: Expectations) -> Report:
    for tree in expected.compiler_trees.values():
        if not is_compiler_tree(tree):
            raise KilnError("holds no tinygrad/", "Name the folder that does.", tree)
    found, report = survey(root, expected.exclude), Report()
    if expected.trusted_keys:
        signing.load_trusted_keys(expected.trusted_keys)  # a bad key file is no fault of the tree
    listed: set[Path] = set()
    for path in found.manifests:
        with _noting(path, report.faults):
            listed |= _check_manifest(path, root, expected, report.faults)
    for path in (root / name for name in expected.required_files):
        with _noting(path, report.faults):
            found.artifacts |= _check_required(path) if path not in found.artifacts | listed else set()
    checker = _Checker(expected, found.compiler_trees)
    for path in sorted(found.artifacts | listed):
        report.artifacts.append(finding := Finding(path))
        with _noting(path, finding.faults):
            checker.check(finding)
        if expected.trusted_keys and path not in listed:
            finding.faults.append(
                printable(f"{display_path(path)}: is in no signed release. Bundle and sign it, or remove it.")
            )
    if not report.artifacts:
        report.faults.append(f"{display_path(root)}: holds no artifact. Build them first, or name the right folder.")
    if not expected.targets:
        report.faults += _mixed_devices(root, report.artifacts, listed)
    codes = {each.architecture: display_path(each.path) for each in report.artifacts if each.architecture}
    # As with devices, a release manifest says that a mix is meant.
    meant = {each.architecture for each in report.artifacts if each.path in listed}
    if len(codes) > 1 and not codes.keys() <= meant:
        mix = ", ".join(f"{name} is for {architecture}" for architecture, name in sorted(codes.items()))
        report.faults.append(printable(f"{display_path(root)}: mixes CPUs: {mix}. Build all with one MODELKILN_CPU."))
    # Two plans for different GPUs look alike, so only --gpu says that their mix is meant.
    if not expected.gpus and (mix := mix_of_gpus(checker.needs)):
        report.faults.append(printable(f"{display_path(root)}: mixes GPUs: {mix}. {MIXED_GPUS_FIX}"))
    return report


def check_bundle(bundle: Path, expected: Expectations) -> Report:
    """`check_release` on what the bundle would install."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as temporary:
        folder = Path(temporary)
        try:
            with naming(bundle):
                unpack(bundle, folder, expected.trusted_keys)
        except KilnError as error:
            return Report(faults=[printable(str(error))])
        report = check_release(folder, expected)
    for faults in (report.faults, *(finding.faults for finding in report.artifacts)):
        faults[:] = [fault.replace(display_path(folder), display_path(bundle)) for fault in faults]
    for finding in report.artifacts:
        finding.path = bundle / finding.path.relative_to(folder)
    return report


@contextlib.contextmanager
def _noting(path: Path, faults: list[str]) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        faults.append(str(error))
    except OSError as error:
        faults.append(f"{display_path(path)}: cannot be read: {error.strerror}. Check the file and its permissions.")
    faults[:] = map(printable, faults)


def _check_manifest(path: Path, root: Path, expected: Expectations, faults: list[str]) -> set[Path]:
    """Check a release manifest and return its artifacts. Those are hashed later, against their receipts."""
    data = read_small(path)
    if expected.trusted_keys:
        signature = path.with_name(manifest.SIGNATURE_NAME)
        manifest.verify(
            data, read_small(signature) if signature.exists() else None, expected.trusted_keys, display_path(path)
        )
    release = manifest.Manifest.from_bytes(data, display_path(path))
    for name, blob in release.files.items():
        if CHUNK_SUFFIX.sub("", name) not in release.artifacts:
            with _noting(path.parent / name, faults):
                integrity.check_listed(path.parent / name, blob)
    faults += map(str, additions.added_files(path.parent, release, bool(expected.trusted_keys), expected.exclude, root))
    for name in release.folders:
        if not (path.parent / name).is_dir():
            faults.append(
                f"{display_path(path.parent / name)}: this folder is missing. Use `modelkiln release install`."
            )
    return {path.parent / name for name in release.artifacts}


def _check_required(path: Path) -> set[Path]:
    """Check a required file that the survey did not take, and return it if it is an artifact after all."""
    if not chunks.exists(path) and not path.is_dir():
        raise required_files.missing(path)
    for part in chunks.parts(path):
        integrity.refuse_pointer(part)
    return {path} if artifact_name(path.name) == path.name else set()


def _mixed_devices(root: Path, findings: list[Finding], listed: set[Path]) -> list[str]:
    """Report a mix of devices that neither --target nor a release manifest allows."""
    meant = {tuple(finding.devices) for finding in findings if finding.path in listed}
    examples = {tuple(finding.devices): finding.path for finding in reversed(findings) if finding.devices}
    if len(examples) < 2 or examples.keys() <= meant:
        return []
    mix = ", ".join(
        f"{display_path(path)} is for {' and '.join(devices)}" for devices, path in sorted(examples.items())
    )
    return [
        printable(f"{display_path(root)}: mixes devices: {mix}. Rebuild the odd one, or give each intended --target.")
    ]


class _Checker:
    def __init__(self, expected: Expectations, shipped_trees: list[Path]) -> None:
        self._targets, self._shipped_trees = expected.targets, shipped_trees
        self._required, self._gpus = expected.required, expected.gpus
        # Of the artifacts that were checked, and have receipts.
        self.needs: dict[str, Needs] = {}
        usual = shipped_trees or list(filter(None, [expected.fallback_tree]))
        named = {**({ANY_TARGET: usual[0]} if len(usual) == 1 else {}), **expected.compiler_trees}
        self._trees = {target: SourceTree(Path(display_path(tree))) for target, tree in named.items()}

    def check(self, finding: Finding) -> None:
        path, name = finding.path, display_path(finding.path)
        receipt = integrity.shipped_receipt(path)
        if receipt:
            finding.not_run += [f"{check.name} ({check.note})" for check in receipt.checks if check.status == "not run"]
            finding.has_receipt, finding.kind = True, receipt.kind
            finding.faults += map(str, provenance.failed_checks(name, receipt.checks))
            self.needs[name] = needs = needs_of(receipt)
            finding.faults += map(str, provenance.opencl_faults(name, needs.target, needs.device, self._targets))
            finding.faults += map(str, needs.gpu_faults(name, self._gpus))
            finding.verified_since = as_built(data := receipt_path(path).read_bytes()) != data
            finding.weak = weaknesses(receipt.checks)
            finding.architecture = provenance.architecture_in(receipt)
        else:
            finding.not_run.append("hash (it has no receipt)")
        integrity.check_integrity(path, receipt)
        if receipt and receipt.kind == CheckRecipe.kind:
            finding.faults += map(str, untested_files(path))
            finding.faults += map(str, needs.target_faults(name, self._targets))
            return
        if receipt and receipt.kind == LibraryRecipe.kind:
            finding.faults += map(str, requirements.unmet(self._required, receipt, name))
            finding.faults += map(str, unpaired_files(path, receipt))
            finding.faults += map(str, needs.target_faults(name, self._targets))
            return
        if receipt.backend != "tinygrad" if receipt else path.name.lower().endswith(PLAN_SUFFIXES):
            finding.faults += map(str, requirements.unmet(self._required, receipt, name))
            finding.kind = "plan"
            finding.faults += map(str, triton.config_faults(path, receipt) if receipt else ())
            finding.faults += map(str, provenance.device_faults(name, [provenance.PLAN_DEVICE], self._targets))
            return
        try:
            scan = scan_file(path)
        except KilnError:
            if not is_opaque(receipt):
                raise
            finding.kind = "data"
            return
        finding.kind = compatibility.kind_of(scan, receipt)
        finding.faults += compatibility.key_faults(name, scan, finding.kind)
        if not compatibility.is_capture(scan):
            finding.kind = "data" if finding.kind == "capture" else finding.kind
            return
        finding.faults += map(str, requirements.unmet(self._required, receipt, name))
        finding.devices = sorted(compatibility.accelerators(scan))
        finding.faults += map(str, provenance.device_faults(name, finding.devices, self._targets))
        if "QCOM" in finding.devices and self._targets:
            is_mesas = provenance.built_by_mesa(receipt) if receipt else compatibility.names_mesa(path, scan)
            finding.faults += map(str, provenance.adreno_faults(name, is_mesas, self._targets))
        finding.faults += compatibility.tree_faults(name, scan, receipt, self._tree_for(name, scan, receipt))

    def _tree_for(self, name: str, scan: Scan, receipt: Receipt | None) -> SourceTree:
        by_device = [
            target for target in self._trees if provenance.device_of(target) in compatibility.accelerators(scan)
        ]
        for target in (*([provenance.target_of(receipt)] if receipt else []), *by_device, ANY_TARGET):
            if target in self._trees:
                return self._trees[target]
        for tree in self._shipped_trees:
            if changes_in_tree(receipt, tree) == []:  # the one that built it
                return SourceTree(Path(display_path(tree)))
        several = len(self._shipped_trees) > 1
        cause = (
            f"any of {', '.join(map(display_path, self._shipped_trees))} could load it"
            if several
            else "no tinygrad for it was found"
        )
        if several and changes_in_tree(receipt, self._shipped_trees[0]):
            cause = f"none of {', '.join(map(display_path, self._shipped_trees))} is the tinygrad that built it"
        raise KilnError(cause, "Name the folder that holds its tinygrad/: --compiler-tree [TARGET=]DIR", name)
