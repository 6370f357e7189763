"""A release in words and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from modelkiln.base.chunks import CHUNK_SUFFIX
from modelkiln.base.quantities import format_size
from modelkiln.core.job import Json
from modelkiln.core.receipt import SUFFIX
from modelkiln.shipping.release.contents import Contents
from modelkiln.shipping.release.manifest import Manifest


def manifest_json(release: Manifest) -> Json:
    return {
        "release": {"name": release.name or None, "version": release.version or None},
        "artifacts": [*release.artifacts],
        "files": {name: vars(blob) for name, blob in release.files.items()},
        "not_run": [*map(str, release.not_run)],
        "weak": release.weak,
    }


def contents_json(contents: Contents) -> Json:
    needs = {name: asdict(each) for name, each in contents.needs.items()}
    return {**manifest_json(contents.as_verified), "id": contents.id, "signer": contents.signer or None, "needs": needs}


def rows(contents: Contents, is_trusted: bool) -> Iterator[tuple[str, str]]:
    """For `release status` and `inspect`."""
    release = contents.release
    yield from (("name", release.name),) if release.name else ()
    yield "version", release.version or "none"
    yield "id", contents.id
    trust = "trusted" if is_trusted else "not checked"
    yield "signer", f"{contents.signer}, {trust}" if contents.signer else "not signed"
    for name, receipt in contents.receipts.items():
        needs = f" for {contents.needs[name]}" if name in contents.needs else ""
        yield "artifact", f"{name}: {receipt.kind}{needs}, {format_size(receipt.artifact.size)}"
    own = {name + suffix for name, each in contents.receipts.items() for suffix in (SUFFIX, *each.files)}
    for name, blob in release.files.items():
        if CHUNK_SUFFIX.sub("", name) not in own:
            yield "file", f"{name}, {format_size(blob.size)}"
    yield from (("caveat", line) for line in contents.as_verified.caveats())
