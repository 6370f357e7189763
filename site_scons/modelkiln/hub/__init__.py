"""Files from the Hugging Face Hub, pinned by a lock file."""

from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute
from modelkiln.core.session import Session

SCHEME = "hf://"


def resolve_input(text: str, session: Session, locked: bool = False) -> Path:
    """A command's input as an absolute path. An hf:// address is fetched first."""
    if not text.lower().startswith(SCHEME):
        return absolute(text)
    from modelkiln.hub.files import HubFiles
    from modelkiln.hub.lock import default_lock, is_frozen
    from modelkiln.hub.request import is_code, read_address

    variables = session.variables
    files = HubFiles(read_address(text), default_lock(variables), session)
    if locked or is_frozen(variables):
        files.require_locked()
    if len(names := files.names()) > 1:
        raise KilnError(f"matches {', '.join(names)}", "Name one file.", text)
    if not is_code(names[0]):
        return files.cached(names[0])
    # Code imports its neighbours, and in the Hub's cache those may be files that another tool fetched unpinned.
    folder = files.lock.parent / files.request.folder
    files.place(names[0], folder)
    return folder / names[0]
