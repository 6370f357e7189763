"""Feeds damaged samples to the readers, under caps on CPU time and memory. Prints a JSON tally by reader.

python -m tests.formats.fuzz [--cases 20000] [--seed 7] [READER ...]
"""

import argparse
import json
import resource
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from random import Random

from modelkiln.base.errors import printable
from tests.formats.mutations import mutated
from tests.formats.readers import READERS, Reader, lay_out

MOST_MEMORY, MOST_CPU_SECONDS = 512 << 20, 10
LONGEST_MESSAGE = 5000


class TooSlow(BaseException):
    pass


def cap_this_process() -> None:
    def stop(*_):
        raise TooSlow

    signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))


def outcome(reader: Reader, path: Path, data: bytes) -> str:
    """Either "read", "refused", or what went wrong and where."""
    path.write_bytes(data)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        reader.read(path)
    except reader.refusal as error:
        return "refused" if 0 < len(str(error)) <= LONGEST_MESSAGE else f"unclear: {printable(str(error)):.80}"
    except (Exception, TooSlow) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if "site_scons" in frame.filename]
        return f"{type(error).__name__} at {Path(own[-1].filename).name}:{own[-1].lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "read"


def fuzz(reader: Reader, folder: Path, cases: int, seed: int) -> Counter:
    path, random = folder / reader.sample, Random(seed)
    sample = path.read_bytes()
    tally = Counter(outcome(reader, path, mutated(path.name, sample, random)) for _ in range(cases))
    path.write_bytes(sample)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", metavar="READER", default=list(READERS), help=", ".join(READERS))
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cap_this_process()
    with tempfile.TemporaryDirectory() as temporary:
        folder = lay_out(Path(temporary, "samples"))
        print(json.dumps({name: fuzz(READERS[name], folder, args.cases, args.seed) for name in args.readers}, indent=1))
