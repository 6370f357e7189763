"""The artifacts that failed a later check on this machine. No cache may restore them as passed."""

from modelkiln.core.receipt import Receipt
from modelkiln.core.session import Session


def has_failed(session: Session, receipt: Receipt) -> bool:
    return bool(session.blob_cache.get("failures", receipt.artifact.sha256))


def mark(session: Session, receipt: Receipt, failed: bool) -> None:
    if failed != has_failed(session, receipt):
        session.blob_cache.put("failures", receipt.artifact.sha256, b"failed" if failed else b"")
