"""The builders whose keywords come from a table of options."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelkiln.app.options import Option
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.pipeline import naming
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.declare import declare


def tinygrad_model(env: Any, target: Any, source: Any, **keywords: Any) -> Any:
    """Compile a model. `source` may also list external data files that SCons must build first."""
    from modelkiln.app.model import OPTIONS, model_recipe

    make = functools.partial(model_recipe, target=_chosen_target(env, target))
    return _declare(env, "TinygradModel", target, source, OPTIONS, keywords, make)


def model_library(env: Any, target: Any, source: Any, **keywords: Any) -> Any:
    """Compile a model into `libNAME.a` and `NAME.h`, and return those two nodes."""
    from modelkiln.app.library import OPTIONS, library_recipe

    make = functools.partial(library_recipe, target=_chosen_target(env, target))
    nodes = _declare(env, "ModelLibrary", target, source, OPTIONS, keywords, make)
    nodes[0].attributes.shared = True  # it is position-independent, so SharedLibrary may take it
    return nodes


def expected_outputs(env: Any, target: Any, source: Any, **keywords: Any) -> Any:
    """Record the oracle's calls on a model, for the `expected` of a `TinygradModel` with the same options."""
    from modelkiln.app.model import INPUT_OPTIONS
    from modelkiln.backends.tinygrad.recipes.expected import ExpectedRecipe

    make = functools.partial(ExpectedRecipe, python=_chosen_target(env, target).python)
    return _declare(env, "ExpectedOutputs", target, source, INPUT_OPTIONS, keywords, make)


def tinygrad_warp(env: Any, target: Any, **keywords: Any) -> Any:
    from modelkiln.app.warp import OPTIONS, warp_recipe

    make = functools.partial(warp_recipe, target=_chosen_target(env, target))
    return _declare(env, "TinygradWarp", target, None, OPTIONS, keywords, make)


def tinygrad_capture(env: Any, target: Any, source: Any, **keywords: Any) -> Any:
    from modelkiln.app.capture import OPTIONS, capture_recipe

    keywords["import_paths"] = [
        environment.any_path(env, path) for path in env.Flatten([keywords.get("import_paths", ())])
    ]
    make = functools.partial(capture_recipe, target=_chosen_target(env, target))
    return _declare(
        env, "TinygradCapture", target, environment.one_file(env, source, "the script"), OPTIONS, keywords, make
    )


def tensorrt_plan(env: Any, target: Any, source: Any, *, python: Any = None, **keywords: Any) -> Any:
    from modelkiln.app.plan import OPTIONS, plan_recipe

    keywords |= {"python": environment.python(env, python), "plugins": env.Flatten([keywords.get("plugins") or []])}
    return _declare(env, "TensorRTPlan", target, source, OPTIONS, keywords, plan_recipe)


def _chosen_target(env: Any, output: Any) -> Any:
    with naming(environment.output_path(env, output)):
        return environment.tinygrad_target(env)


def refuse_wrong_keywords(builder: str, positional: Sequence[str], options: Sequence[Option], given: Json) -> None:
    names = [option.name for option in options]
    faults = [f"got an unexpected keyword argument '{name}'" for name in given if name not in names]
    faults += [f"is missing '{o.name}'" for o in options if o.parser.get("required") and o.name not in given]
    if faults:
        raise KilnError(f"{builder}() {faults[0]}", f"Its arguments are: {', '.join([*positional, *names])}.")


def _declare(
    env: Any, builder: str, target: Any, source: Any, options: Sequence[Option], given: Json, make: Callable[..., Any]
) -> Any:
    refuse_wrong_keywords(builder, ["target", *([] if source is None else ["source"])], options, given)
    output, inputs = environment.output_path(env, target), []

    def node(name: str, file: Any) -> Any:
        if name == "sample" and (folder := environment.as_folder(env, file)):
            inputs.extend(env.Glob(f"{folder}/*.np[yz]"))  # some may be SCons's to build
            return folder
        found = environment.one_file(env, file, name)
        # A search writes the tuning file, so SCons must not ask for it beforehand.
        inputs.extend([] if name == "tuning" and given.get("tune") else [found])
        return found

    with naming(output):
        files = [] if builder == "TinygradWarp" else [node("the source", x) for x in env.Flatten([source]) or [[]]]
        models = [file for file in files if file.name.lower().endswith(".onnx")] or files
        model = (
            environment.one_file(env, models, "the model") if builder == "TensorRTPlan" else next(iter(models), None)
        )
        # Containers are copied, because an SConscript may change one and declare another target with it.
        copies = {name: copied(value) for name, value in given.items()}
        copies |= {"sample": env.Flatten([given["sample"]])} if given.get("sample") else {}
        nodes = {o.name: o.with_files(functools.partial(node, o.name), copies.get(o.name, o.default)) for o in options}

    def make_recipe() -> Any:
        values = {option.name: option.with_files(environment.source_path, nodes[option.name]) for option in options}
        with naming(output):
            return make(output=output, **values, **({"source": environment.source_path(model)} if model else {}))

    return declare(env, make_recipe, inputs)


def copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value.tolist() if hasattr(value, "tolist") else value
