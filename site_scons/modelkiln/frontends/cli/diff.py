"""`modelkiln diff`."""

import argparse
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln.app.diff import compare, pairs
from modelkiln.app.diff.preview import preview, without_building
from modelkiln.app.diff.runs import Settings, samples_at
from modelkiln.app.variables import choose_target
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.seal import SEAL, is_sealed
from modelkiln.base.signing import TRUSTED_KEYS_VARIABLE
from modelkiln.core.job import Json
from modelkiln.core.overwriting import refuse_to_destroy, write_generated
from modelkiln.core.pipeline import naming
from modelkiln.frontends.cli import common
from modelkiln.frontends.cli.report import html, markdown, terminal
from modelkiln.toolchain.compiler_tree import find_tree
from modelkiln.toolchain.interpreter import find_interpreter

NOT_COMPARED_STATUS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="two artifacts, ONNX models, folders or releases",
    )
    add("--compiler-tree", type=absolute, metavar="NEXT", help="compare each PATH with its build on this tree")
    for side in "ab":
        add(f"--tree-{side}", type=absolute, metavar="DIR", help=f"the tinygrad tree that runs {side.upper()}")
    add("--python", metavar="PATH", help="this interpreter, in place of the builds'")
    add("--target", help="for a pickle with no receipt; by default, by platform")
    add("--trusted-keys", metavar="FILE", help=f"refuse a release of other signers (default: {TRUSTED_KEYS_VARIABLE})")
    add("--sample", type=absolute, metavar="PATH", help="real inputs: an .npz file, or a folder with one a step")
    add(
        "--steps",
        type=int,
        metavar="N",
        help="calls in a row; by default one a sample, or 50 where there may be state, else 2",
    )
    add(
        "--seconds",
        type=float,
        default=Settings.seconds,
        help="for timing each pair (default: %(default)g); 0 for none",
    )
    add("--rtol", type=float, metavar="X", help="the relative tolerance; by default, by the coarser precision")
    add("--atol", type=float, metavar="X", help="the absolute tolerance; integers must be equal without it")
    add("--exit-code", action="store_true", help="exit with 1 if outputs differ, or 3 if some could not be compared")
    add("--json", action="store_true", help="print every figure as JSON")
    add("--markdown", type=absolute, metavar="FILE", help="also write the report for a pull request")
    add("--html", type=absolute, metavar="FILE", help="also write it as one page with charts")
    common.add_force_argument(parser)


def run(args: argparse.Namespace) -> int:
    args.paths = [common.artifact_or_model(text, args) for text in args.paths]
    given = {"MODELKILN_TARGET": args.target, "MODELKILN_PYTHON": args.python}
    target = choose_target(lambda name: given.get(name) or args.session.variables.get(name), absolute)
    settings = Settings(target, samples_at(args.sample), args.steps, args.seconds, args.rtol, args.atol)
    pages = [(file, render) for file, render in ((args.markdown, markdown.render), (args.html, html.render)) if file]
    for file, _ in pages:
        if file.is_dir() or not file.parent.is_dir() or file in args.paths:
            raise KilnError("the report cannot be written there", "Name a new file in a folder that exists.", file)
        refuse_to_destroy(file, functools.partial(is_sealed, file), args.session)
    for tree in filter(None, (args.compiler_tree, args.tree_a, args.tree_b)):
        find_tree(tree, find_interpreter(target.python, args.session), args.session)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        report = (_preview if args.compiler_tree else _diff)(args, settings, Path(scratch))
    for file, render in pages:
        with naming(file):
            write_generated(file, f"{render(report)}\n<!-- {SEAL} -->\n", args.session)
    print(json.dumps(report, indent=1) if args.json else terminal.render(report, args.verbose))
    return _status(report["artifacts"]) if args.exit_code else 0


def _diff(args: argparse.Namespace, settings: Settings, scratch: Path) -> Json:
    if len(args.paths) != 2:
        raise KilnError("diff compares two paths", "Give A and B, or --compiler-tree NEXT to preview a bump.")
    matched = pairs.match(args.paths, (args.tree_a, args.tree_b), _keys(args), scratch, args.session)
    entries = (compare.compare_pair(pair, settings, args.session) for pair in matched)
    return compare.document(display_path(args.paths[0]), display_path(args.paths[1]), entries, settings)


def _preview(args: argparse.Namespace, settings: Settings, scratch: Path) -> Json:
    if args.tree_b:
        raise KilnError("--compiler-tree is already the tree of B", "Leave out --tree-b.")

    def entries() -> Iterator[Json]:
        for number, path in enumerate(dict.fromkeys(args.paths)):
            for _, side in pairs.sides_in(path, args.tree_a, _keys(args), scratch / f"release-{number}", args.session):
                if pairs.is_collection(path) and not side.is_pickle:
                    continue  # a bump does nothing to a folder's plans
                if pairs.is_collection(path) and not path.is_dir():
                    why = "is in a release, which holds no sources"
                    yield without_building(side, why, args.compiler_tree, settings, args.session)
                else:
                    yield preview(side, args.compiler_tree, settings, scratch, args.session)

    report = compare.document("today", display_path(args.compiler_tree), entries(), settings)
    if not report["artifacts"]:
        raise KilnError("holds no tinygrad artifact", "Build first.", args.paths[0])
    return report


def _keys(args: argparse.Namespace) -> Path | None:
    return common.file_from(args.trusted_keys, TRUSTED_KEYS_VARIABLE, args)


def _status(entries: list[Json]) -> int:
    if any(entry["verdict"] in compare.BAD or entry.get("over_budget") for entry in entries):
        return 1
    return NOT_COMPARED_STATUS if any(entry["verdict"] == compare.NOT_COMPARED for entry in entries) else 0
