"""`modelkiln cache stats|prune`."""

import argparse
import json

from modelkiln.app.variables import local_store
from modelkiln.base.errors import KilnError
from modelkiln.base.quantities import format_size, parse_size
from modelkiln.frontends.cli import common
from modelkiln.store.local import LocalStore


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    stats = actions.add_parser("stats", help="show what the cache holds")
    stats.add_argument("--json", action="store_true", help="print the result as JSON")
    prune = actions.add_parser("prune", help="evict the least recently used entries")
    prune.add_argument("--max-size", metavar="SIZE", help="what to leave, such as 2G or 0; by default the cache's cap")
    common.add_json_argument(prune)


def run(args: argparse.Namespace) -> int:
    if (store := local_store(args.session.variables)) is None:
        raise KilnError("MODELKILN_CACHE: the cache is off", "Set it to a folder.")
    if args.action == "stats":
        _print_stats(store, args.json)
    else:
        removed = store.prune(store.capacity if args.max_size is None else parse_size(args.max_size, "--max-size"))
        size = sum(entry.size for entry in removed)
        common.show(
            args, {"removed": len(removed), "size": size}, [f"removed {len(removed)} files, {format_size(size)}"]
        )
    return 0


def _print_stats(store: LocalStore, as_json: bool) -> None:
    sections = {name: {"count": 0, "size": 0} for name in ("artifacts", "receipts", "kernels", "oracle", "other")}
    for entry in store.entries():
        section = sections.get(entry.section, sections["other"])
        section["count"] += 1
        section["size"] += entry.size
    size = sum(section["size"] for section in sections.values())
    if as_json:
        print(json.dumps({"folder": str(store.root.parent), "size": size, "capacity": store.capacity, **sections}))
        return
    print(f"{store.root.parent}: {format_size(size)} of {format_size(store.capacity)}")
    for name, section in sections.items():
        print(f"  {name:<10} {section['count']:>6}  {format_size(section['size'])}")
