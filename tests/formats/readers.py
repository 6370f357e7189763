"""Each reader of a file that comes from elsewhere, with a stored sample that it must go on reading."""

import contextlib
import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from modelkiln.app.variables import open_session
from modelkiln.backends.tinygrad.recipes.tuning_file import read_tuning
from modelkiln.base import signing
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.core.receipt import read_receipt
from modelkiln.frontends.cli.main import main
from modelkiln.hub.lock import read_lock
from modelkiln.pickles.diagnose import explain_mismatch
from modelkiln.pickles.layout import read_layout
from modelkiln.pickles.scan import scan_file
from modelkiln.pickles.source import SourceTree
from modelkiln.shipping.archive import Refused
from modelkiln.shipping.packages import manifest as package
from modelkiln.shipping.packages.evidence import accepted_edits
from modelkiln.shipping.release import compatibility
from modelkiln.shipping.release.check import ANY_TARGET, Expectations, check_release
from modelkiln.shipping.release.index import Index
from modelkiln.shipping.release.unpacking import unpack
from modelkiln.store.remote_entry import EntryCodec
from modelkiln.store.remote_protocol import decode_index
from modelkiln.store.remote_settings import RemoteSettings
from tests.formats.samples import STORED
from tests.support import INSTALLED_TREE

TREE, SIGNER = SourceTree(INSTALLED_TREE), STORED / "signer.pub"


class Reader(NamedTuple):
    # In a folder that `lay_out` filled.
    sample: str
    read: Callable[[Path], object]
    refusal: type[Exception] = KilnError


def lay_out(folder: Path) -> Path:
    shutil.copytree(STORED, folder)
    (folder / "installed").mkdir()
    unpack(folder / "release-1.tar", folder / "installed", SIGNER)
    return folder


def container(path):
    return read_layout(io.BytesIO(data := path.read_bytes()), len(data), path.name).container


def pickle_scan(path):
    scan = scan_file(path)
    if fault := explain_mismatch(path.name, scan, TREE) or "".join(compatibility.key_faults(path.name, scan, "model")):
        raise KilnError(str(fault))
    return compatibility.kind_of(scan, None)


def release_around(path, trusted_keys=None):
    report = check_release(path.parent, Expectations(["cpu"], {ANY_TARGET: INSTALLED_TREE}, trusted_keys))
    if report.all_faults:
        raise KilnError(report.all_faults[0])
    return [(finding.path.name, finding.kind) for finding in report.artifacts]


def receipt(path):
    """Through the commands that act on what it says, and not just its parser."""
    artifact = path.with_name("net.pkl")
    found = read_receipt(artifact)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for words in (["inspect"], ["release", "build", "--assume-fresh", str(path.parent.with_name("again.tar"))]):
            main([*words, str(artifact)], _SESSION)
    with contextlib.suppress(KilnError):
        release_around(path)
    return found.kind, found.details.get("container")


_SESSION = open_session({"MODELKILN_CACHE": "off"}, jobs=1)


def bundle(path):
    shutil.rmtree(folder := path.with_name("unpacked"), ignore_errors=True)
    folder.mkdir()
    return sorted(unpack(path, folder, None).artifacts)


def release_index(path, trusted_keys=None):
    return [
        str(each).partition(" (")[0] for each in Index.from_bytes(path.read_bytes(), path.name, trusted_keys).bundles
    ]


def cache_entry(path, trusted_keys=None):
    base_key = json.loads(json.loads((STORED / path.name).read_bytes())["receipt"])["base_key"]
    codec = EntryCodec(RemoteSettings("unused", trusted_keys=trusted_keys))
    return codec.decode(path.read_bytes(), base_key, path.name).kind


def package_manifest(path):
    found = package.manifest_from(package.parse_document(path.read_bytes(), path.name))
    return found.version, sorted(found.artifacts)


def package_evidence(path):
    manifest = STORED / "package-2.json"
    listed = package.manifest_from(json.loads(manifest.read_bytes()))
    return sorted(accepted_edits(package.parse_document(path.read_bytes(), path.name), listed, sha256_file(manifest)))


READERS = {
    **{f"{name} container": Reader(f"{name}.pkl", container) for name in ("plain", "frames", "arena")},
    **{f"{name} scan": Reader(f"{name}.pkl", pickle_scan) for name in ("plain_protocol_3", "frames", "arena")},
    "chunk manifest": Reader("installed/net.pkl.chunkmanifest", release_around),
    "receipt": Reader("installed/net.pkl.receipt.json", receipt),
    "release manifest": Reader("installed/modelkiln-release.json", release_around),
    "signature": Reader("installed/modelkiln-release.json.sig", lambda path: release_around(path, SIGNER)),
    "bundle": Reader("release-1.tar", bundle),
    "trusted keys": Reader("signer.pub", lambda path: len(signing.load_trusted_keys(path))),
    "cache entry": Reader("cache-entry-1.json", cache_entry),
    "signed cache entry": Reader("cache-entry-1.json", lambda path: cache_entry(path, SIGNER)),
    "cache index": Reader("cache-index-1.bin", lambda path: len(decode_index(path.read_bytes())), ValueError),
    "cache index 2": Reader("cache-index-2.bin", lambda path: len(decode_index(path.read_bytes())), ValueError),
    "release index": Reader("release-index-1.json", release_index),
    "signed release index": Reader(
        "release-index-1.json", lambda path: release_index(path, STORED / "index-signer.pub")
    ),
    "package 1": Reader("package-1.json", package_manifest, Refused),
    "package 2": Reader("package-2.json", package_manifest, Refused),
    "package evidence": Reader("evidence-1.json", package_evidence, Refused),
    "hub lock": Reader("hub-lock-1.json", lambda path: sorted(read_lock(path))),
    "tuning file": Reader("tuning-1.txt", lambda path: sorted(read_tuning(path))),
}
