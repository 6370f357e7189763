"""Arguments and steps that the building commands share."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.app.options import CHUNKS, Convert, Option
from modelkiln.app.variables import choose_python, choose_target, obtained_here, stored_recipe, with_package
from modelkiln.backends.tinygrad.recipes.target import DRIVERS, SETTINGS, Target
from modelkiln.base.chunks import CHUNK_SIZE
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.quantities import parse_size
from modelkiln.core.hidden import for_scripts
from modelkiln.core.job import Json
from modelkiln.core.pipeline import Outcome, build, naming
from modelkiln.core.receipt import SUFFIX, Receipt
from modelkiln.core.recipe import Recipe
from modelkiln.core.session import Session
from modelkiln.hub import resolve_input

R = TypeVar("R")
JSON_VERSION = 1
_TARGET_FLAGS = ("target", "compiler_tree", "python", "cpu", "driver", "flags", "bounded_wait")


def artifact_path(text: str) -> Path:
    """The artifact for a path, which may name its receipt or chunk manifest."""
    return absolute(text.removesuffix(SUFFIX).removesuffix(".chunkmanifest"))


def artifact_or_model(text: str, args: argparse.Namespace) -> Path:
    """As `artifact_path`. An hf:// address is fetched."""
    return artifact_path(str(resolve_input(text, args.session)))


def add_target_arguments(parser: argparse.ArgumentParser, is_for_any_device: bool = True) -> None:
    group = parser.add_argument_group("target", "Each defaults to its MODELKILN_ variable.")
    group.add_argument("--compiler-tree", metavar="DIR", help="the folder that holds tinygrad/")
    group.add_argument("--python", metavar="PATH", help="the interpreter that compiles")
    group.add_argument("--cpu", metavar="LEVEL", help="the instruction set of CPU kernels, such as x86-64-v2")
    group.add_argument("--flags", metavar="'NAME=VALUE ...'", help="more tinygrad settings")
    if not is_for_any_device:
        return
    group.add_argument("--target", help=f"{', '.join(SETTINGS)}; by default, by platform")
    group.add_argument("--driver", type=str.lower, choices=DRIVERS, help="our compile code, or the tree's scripts")
    group.add_argument("--bounded-wait", metavar="SECONDS", help="exit 73 when a host program waits this long")
    group.add_argument("--package", metavar="PATH", help="for a QCOM target: import from this package")
    group.add_argument("--trusted-keys", metavar="FILE", help="refuse a package that none of these keys signed")


def target_from(args: argparse.Namespace) -> Target:
    given = {f"MODELKILN_{name.upper()}": getattr(args, name, None) for name in _TARGET_FLAGS}
    return choose_target(lambda name: given.get(name) or args.session.variables.get(name), absolute)


def python_from(args: argparse.Namespace) -> Path | str | None:
    return choose_python(args.python or args.session.variables.get("MODELKILN_PYTHON"), absolute)


def file_from(given: str | None, variable: str, args: argparse.Namespace) -> Path | None:
    named = given or args.session.variables.get(variable)
    return absolute(named) if named else None


def add_chunk_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chunks", action="store_const", const=CHUNK_SIZE, help="write 45 MiB chunks")

    def size(text: str) -> int:
        if not (count := parse_size(text, "--chunk-size")):
            raise KilnError("the chunk size is 0", "Give a number of bytes, 1024 or more.", "--chunk-size")
        return count

    parser.add_argument("--chunk-size", dest="chunks", type=size, metavar="SIZE", help="write chunks of this size")


def add_source_and_output(parser: argparse.ArgumentParser, output: str, read: Convert = absolute) -> None:
    parser.add_argument("source", metavar="IN.onnx", help="a file, or hf://OWNER/REPO[@REVISION]/PATH")
    parser.add_argument("output", type=read, metavar=output)


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def show(args: argparse.Namespace, document: Json, lines: Iterable[str]) -> None:
    """Print a command's result: the document with --json, and otherwise the lines."""
    print(json.dumps({"version": JSON_VERSION, **document}, indent=1) if args.json else "\n".join(lines), flush=True)


def add_require_argument(parser: argparse.ArgumentParser) -> None:
    help = "fail if that check was weak or not run (default: MODELKILN_REQUIRE)"
    parser.add_argument("--require", action="append", metavar="verified,bounded", help=help)


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    help = "replace a file that modelkiln did not write, or that was changed since"
    parser.add_argument("--force", action="store_true", help=help)


def add_environment_argument(parser: argparse.ArgumentParser) -> None:
    help = "a variable for the script, which inherits none; NAME alone takes the shell's value"
    parser.add_argument("--env", action="append", default=[], metavar="NAME[=VALUE]", help=help)


def _session_with_environment(args: argparse.Namespace) -> Session:
    given = {}
    for name, sign, value in (text.partition("=") for text in getattr(args, "env", ())):
        if not sign and name not in args.session.variables:
            raise KilnError(f"{name} is not set", "Set it, or give NAME=VALUE.", "--env")
        given[name] = value if sign else args.session.variables[name]
        if not name or not for_scripts({name: value}):
            raise KilnError(f'"{name}" cannot be given to a script', "Set it for the command itself.", "--env")
    session: Session = dataclasses.replace(args.session, environment=given)
    return session


def add_share_argument(parser: argparse.ArgumentParser) -> None:
    help = "also ship stored calls that hold your samples, so that the device can verify with them"
    parser.add_argument("--share-samples", action="store_true", help=help)


def add_options(parser: argparse.ArgumentParser, options: Iterable[Option]) -> None:
    add_force_argument(parser)
    add_require_argument(parser)
    add_json_argument(parser)
    parser.add_argument("--locked", action="store_true", help="fail rather than pin a new hf:// file")
    for option in options:
        if option is CHUNKS:
            add_chunk_argument(parser)
        elif option.flag != "":
            switch = {"action": "store_const", "const": not option.default}
            settings = {"default": option.default, **({"metavar": option.metavar} if option.metavar else switch)}
            flag = option.flag or f"--{option.name.replace('_', '-')}"
            parser.add_argument(flag, dest=option.name, help=option.help, **{**settings, **option.parser})


def recipe_from(args: argparse.Namespace, options: Iterable[Option], make: Callable[..., R], **readers: Convert) -> R:
    """The recipe that `make` returns for the options. Each of `readers` gets one more argument from `args`."""

    def file(text: str) -> Path:
        return resolve_input(text.removesuffix(".chunkmanifest"), args.session, getattr(args, "locked", False))

    with naming(args.output):
        values = {option.name: option.with_files(file, option.read(getattr(args, option.name))) for option in options}
        values |= {name: read(args) for name, read in readers.items()}
        return make(output=args.output, **values, **({"source": file(args.source)} if "source" in args else {}))


def build_and_report(
    args: argparse.Namespace, options: Iterable[Option], make: Callable[..., Recipe[Any]], **readers: Convert
) -> int:
    recipe = recipe_from(args, options, make, **readers)
    package, keys = getattr(args, "package", None), getattr(args, "trusted_keys", None)
    recipe = obtained_here(recipe, with_package(recipe, args.session.variables, package, keys), Path.cwd())
    outcome = build(recipe, _session_with_environment(args))
    show_outcome(args, outcome, str(outcome))
    return 0


def show_outcome(args: argparse.Namespace, outcome: Outcome, line: str) -> None:
    if not args.json:
        args.session.report("\n  ".join([line, *(outcome.reasons[2:] if args.verbose else ())]))
        return
    receipt = outcome.receipt
    about = {"artifact": display_path(outcome.output), "how": outcome.how, "reasons": outcome.reasons}
    facts = {**vars(receipt.artifact), "key": receipt.key.digest, "checks": [*map(vars, receipt.checks)]}
    show(args, {**about, "seconds": outcome.seconds, **facts, "details": receipt.details}, [])


def recipe_in(receipt: Receipt, artifact: Path, args: argparse.Namespace, python: Path | str | None) -> Recipe[Any]:
    """A stored recipe, under the --compiler-tree of this command."""
    return stored_recipe(receipt, artifact, args.compiler_tree and absolute(args.compiler_tree), python)


def table(path: Path, rows: Iterable[tuple[str, str]]) -> list[str]:
    """The lines that describe a file, one fact a line."""
    return [display_path(path), *(f"  {name:<10} {printable(value)}" for name, value in rows)]


def for_each_artifact(args: argparse.Namespace, examine: Callable[[Path], tuple[bool, Json, list[str]]]) -> int:
    """Report on each artifact, going on after an error, and return the exit status.

    `examine` gives whether all is well, the JSON and the lines.
    """
    status, found = 0, list[Json]()
    for artifact in dict.fromkeys(args.artifacts):
        try:
            is_fine, document, lines = examine(artifact)
        except KilnError as error:
            print(error, file=sys.stderr)
            is_fine, document, lines = False, {"error": str(error)}, []
        status |= not is_fine
        found.append({"artifact": display_path(artifact), **document})
        if lines and not args.json:
            print("\n".join(lines), flush=True)
    if args.json:
        show(args, {"artifacts": found}, [])
    return status


def add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compiler-tree", metavar="DIR", help="this tinygrad tree, in place of the build's")
    parser.add_argument("--python", metavar="PATH", help="this interpreter, in place of the build's")
