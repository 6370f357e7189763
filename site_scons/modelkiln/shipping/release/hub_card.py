"""The two files that make a release folder a Hugging Face model repository."""

from pathlib import Path

from modelkiln.base.files import sha256_bytes
from modelkiln.core.overwriting import refuse_to_destroy_folder
from modelkiln.core.session import Session
from modelkiln.shipping.release import manifest
from modelkiln.shipping.release.manifest import Manifest

NAMES = ("README.md", ".gitattributes")
_LARGE_FILES = "* filter=lfs diff=lfs merge=lfs -text\n"
_SMALL_FILES = ("*.json", "*.sig", "*.chunkmanifest", *NAMES)


def hub_files(release: Manifest) -> dict[str, str]:
    # "-text" everywhere: a changed line ending would break a hash.
    attributes = _LARGE_FILES + "".join(f"{pattern} !filter !diff !merge -text\n" for pattern in _SMALL_FILES)
    return dict(zip(NAMES, (_card(release), attributes), strict=True))


def make_way(folder: Path, is_build_output: bool, session: Session) -> None:
    """Refuse to replace a Hub folder that holds anything but an earlier release, as it was written."""
    hashes = {}
    if previous := manifest.installed_in(folder):
        hashes = {name: blob.sha256 for name, blob in previous.files.items()}
        hashes |= {name: sha256_bytes(text.encode()) for name, text in hub_files(previous).items()}
    documents = (manifest.NAME, manifest.SIGNATURE_NAME) if previous else ()
    # People do edit the card, so even a build never takes that for damage.
    refuse_to_destroy_folder(folder, hashes, documents, session, previous.files if previous and is_build_output else ())


def _card(release: Manifest) -> str:
    rows = [f"| `{_cell(name)}` | {kind} | {target} |" for name, (kind, target) in sorted(release.artifacts.items())]
    skipped = [f"- `{item.artifact}`: {item.check} ({item.reason})" for item in release.not_run]
    weak = [f"- `{name}`: {words}" for name, words in sorted(release.weak.items())]
    lines = [
        *("---", "library_name: modelkiln", "tags:", "- modelkiln", "---", ""),
        *("# Compiled models", ""),
        "Each artifact has a receipt that says what it was made from and how it was checked.",
        "Artifacts hold native code, so load them only from a publisher that you trust.",
        *("", "| artifact | kind | target |", "|---|---|---|", *rows, ""),
        *("Check a download against the tinygrad that will load it:", ""),
        *("    modelkiln release check . --compiler-tree DIR", ""),
        *(("## Checks that were not run", "", *skipped, "") if skipped else ()),
        *(("## Weak checks", "", *weak, "") if weak else ()),
    ]
    return "\n".join(lines)


def _cell(text: str) -> str:
    return text.replace("|", "\\|")
