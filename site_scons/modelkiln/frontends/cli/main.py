"""Pick the subcommand, and turn every failure into one line and an exit status."""

import argparse
import contextlib
import dataclasses
import difflib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import modelkiln
from modelkiln.app.variables import open_session
from modelkiln.base.errors import KilnError
from modelkiln.base.streams import repair_streams
from modelkiln.core import requirements
from modelkiln.core.overwriting import FORCE_VARIABLE
from modelkiln.core.samples import SHARE_VARIABLE
from modelkiln.core.session import Session
from modelkiln.frontends.cli.progress import with_progress

# Each has a purpose and an example, and is a module here with `configure(parser)` and `run(args)`.
COMMANDS = {
    "model": ("compile an ONNX model into a tinygrad pickle", "net.onnx net.pkl --shape x=1x3x224x224"),
    "library": ("compile an ONNX model into a C header and a static library", "net.onnx out/net"),
    "expect": ("record a model's outputs, for checks where there is no onnxruntime", "net.onnx net.expected.npz"),
    "warp": ("compile a camera warp into a tinygrad pickle", "warp.pkl --frame 1928x1208 --warp-to 512x256"),
    "capture": ("compile the captures that a script describes", "fused.py fused.pkl --file policy=policy.onnx"),
    "script": ("run any compile script, cached and atomic", "--output net.pkl compile3.py ./net.onnx net.pkl"),
    "runtime": ("write one module that loads artifacts with only tinygrad", "modeld/modelkiln_runtime.py"),
    "plan": ("build a TensorRT plan", "net.onnx net.plan --fp16 --profile x=1x8:1x64:4x128"),
    "plan-report": ("write one report on a batch of plans", "report.json a.plan b.plan"),
    "hub": ("fetch and pin files from the Hugging Face Hub", "OWNER/NAME 'onnx/*.onnx' --folder models"),
    "run": ("call an artifact or an ONNX model on the arrays in a file", "net.pkl inputs.npz outputs.npz"),
    "bench": ("time an artifact, and each of its kernels", "net.pkl --seconds 5"),
    "diff": ("compare two artifacts, models or releases, or preview a tinygrad bump", "old/ new/ --html diff.html"),
    "bisect": ("find the tinygrad commit that broke a check or a budget", "net.pkl --good v0.13.0 --bad v0.14.0"),
    "inspect": ("show what an artifact, an ONNX model or a bundle holds", "net.pkl"),
    "verify": ("check an artifact's bytes and run its checks again", "models/*.pkl"),
    "why": ("say why an artifact would be rebuilt", "net.pkl"),
    "doctor": ("check that this machine can build", "--target qcom-cl"),
    "cache": ("show or prune the local cache", "prune --max-size 2G"),
    "package": ("record or verify a package of device-built artifacts", "record qcom.zip models/*.pkl"),
    "harden": ("bound the host waits of a captured graph", "in.pkl out.pkl --timeout 5"),
    "release": ("build, index, install, roll back or check a release", "check . --target qcom"),
    "keygen": ("make a signing key", "release.key"),
}


ACTION_EXAMPLES = {
    "cache stats": "--json",
    "cache prune": "--max-size 2G",
    "package record": "qcom.zip models/*.pkl",
    "package verify": "qcom.zip --checkout .",
    "package attest": "qcom.zip --before old_tinygrad",
    "release build": "release.tar models --version 1.4.0 --sign release.key",
    "release index": "catalog --sign release.key",
    "release status": "/data/models",
    "release rollback": "/data/models",
    "release install": "release.tar /data/models",
    "release check": ". --target qcom",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse an unknown word here. argparse would pass it up, and point to the help of `modelkiln` itself."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
            close = difflib.get_close_matches(flag or "", self._option_string_actions, 1, 0.75)
            guess = f" (did you mean {close[0]}?)" if close else ""
            surplus = f"{unknown[0]} is one argument too many, or a flag parts it from the others"
            self.error(f"there is no flag {flag}{guess}" if flag else surplus)
        return parsed, unknown


def _with_example(name: str, arguments: str) -> dict[str, Any]:
    epilog = f"example:\n  modelkiln {name} {arguments}"
    return {"epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    """Add them at every level, so that they may come before or after a subcommand."""
    group = parser.add_mutually_exclusive_group()
    switch: dict[str, Any] = {"action": "store_true", "default": argparse.SUPPRESS}
    group.add_argument("-v", "--verbose", help="show each job, what scripts print, and every row", **switch)
    group.add_argument("-q", "--quiet", help="print only errors, and JSON if it is asked for", **switch)
    for action in parser._actions:
        for inner in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            if example := ACTION_EXAMPLES.get(name := inner.prog.removeprefix("modelkiln ")):
                for setting, value in _with_example(name, example).items():
                    setattr(inner, setting, value)
            _add_common_flags(inner)


def _run(module: Any, args: argparse.Namespace, session: Session) -> int:
    args.verbose, args.quiet, args.json = (getattr(args, name, False) for name in ("verbose", "quiet", "json"))
    variables = _variables_with_flags(args, session)
    session = dataclasses.replace(session, variables=variables, verbose=args.verbose or session.verbose)
    args.session = with_progress(session, args.verbose, args.quiet, args.json)
    if not args.quiet or args.json:
        return int(module.run(args))
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        return int(module.run(args))


def _variables_with_flags(args: argparse.Namespace, session: Session) -> dict[str, str]:
    """The session's variables, with those that a flag sets."""
    variables = dict(session.variables)
    if given := getattr(args, "require", None):
        variables[requirements.VARIABLE] = requirements.spelled(given)
    for flag, variable in (("force", FORCE_VARIABLE), ("share_samples", SHARE_VARIABLE)):
        variables |= {variable: "1"} if getattr(args, flag, False) else {}
    return variables


def main(argv: Sequence[str] | None = None, session: Session | None = None) -> int:
    """Run a command. A caller that passes a `session` keeps its warm workers between calls."""
    repair_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="modelkiln", description=modelkiln.__doc__)
    parser.add_argument("--version", action="version", version=f"modelkiln {modelkiln.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (purpose, example) in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, **_with_example(name, example))
        if next((word for word in words if not word.startswith("-")), None) == name:
            module = importlib.import_module(f"modelkiln.frontends.cli.{name.replace('-', '_')}")
            module.configure(command)
    _add_common_flags(parser)
    try:
        args = parser.parse_args(words)
        if session is not None:
            return _run(module, args, session)
        with open_session(dict(os.environ)) as opened:
            return _run(module, args, opened)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except KilnError as error:
        print(error, file=sys.stderr)
    except ModuleNotFoundError as error:  # as on a device that has only numpy and tinygrad
        print(f"modelkiln: this command needs {error.name}. Install it for {sys.executable}.", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{error.filename or 'modelkiln'}: {error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        print("modelkiln: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 1
