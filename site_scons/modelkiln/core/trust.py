"""Which downloads from the remote cache may be used. The rule holds for as long as a download is kept."""

from collections.abc import Mapping
from pathlib import Path

from modelkiln.base import signing
from modelkiln.base.quantities import is_on
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session

UNSIGNED = "unsigned"
UNSIGNED_VARIABLE = "MODELKILN_REMOTE_CACHE_UNSIGNED"


def accepts_unsigned(variables: Mapping[str, str]) -> bool:
    return is_on(variables, UNSIGNED_VARIABLE) and not variables.get(signing.TRUSTED_KEYS_VARIABLE)


def is_trusted(signer: str, session: Session) -> bool:
    """Whether an artifact with this `Receipt.signer` may still be used. One that was compiled here has none."""
    if signer == UNSIGNED:
        return accepts_unsigned(session.variables)
    variables = session.variables
    listed, own = variables.get(signing.TRUSTED_KEYS_VARIABLE), variables.get(signing.SIGNING_KEY_VARIABLE)
    # With no list, the remote cache trusts this machine's own key. With no remote cache either, nothing says no.
    trusts_own = own and is_on(variables, "MODELKILN_REMOTE_CACHE") and not accepts_unsigned(variables)
    if not signer or not (listed or trusts_own):
        return True
    path = Path(listed or own or "").expanduser().absolute()

    def fingerprints(watch: Watch) -> list[str]:
        watch(path)
        return list(signing.load_trusted_keys(path) if listed else signing.own_key_as_trusted(path))

    return signer in session.remember(f"trusted keys {bool(listed)} {path}", fingerprints)
