"""`env.ArtifactPackage`."""

from pathlib import Path
from typing import Any

import SCons.Action
import SCons.Node
from SCons.Script import GetOption

from modelkiln.app.variables import file_named, is_imported
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core import requirements
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.actions import BuildAction, add_action, in_dry_runs
from modelkiln.frontends.scons.declare import Declared


def artifact_package(env: Any, target: Any, artifacts: Any, *, version: int = 2) -> Any:
    """Package the artifacts on the device, or in a cross build import them from the package."""
    if not (isinstance(target, str | Path) or hasattr(target, "get_abspath")):
        raise KilnError(f"the package is {target!r}", "Give one folder or archive, then the artifacts.")
    package = environment.any_path(env, target if hasattr(target, "get_abspath") else str(target))
    if type(version) is not int or version not in (1, 2):
        raise KilnError(f"there is no package version {version!r}", "Choose 2, or 1 for StarPilot's.", package)
    nodes = [environment.one_file(env, artifact, "an artifact") for artifact in env.Flatten([artifacts])]
    if not nodes:
        raise KilnError("has no artifact", "Give those that the tinygrad builders returned.", package)
    for node in nodes:
        if not hasattr(getattr(getattr(node.attributes, "modelkiln", None), "make_recipe", lambda: None)(), "target"):
            raise KilnError(f"{node} is no tinygrad artifact", "Give what such a builder returned.", package)

    variables, root = environment.variables_of(env), Path(env.Dir("#").get_abspath())
    for_qcom = [node for node in nodes if node.attributes.modelkiln.make_recipe().target.is_for_comma]
    declared: list[Declared] = [node.attributes.modelkiln for node in for_qcom]
    if imported := [each for each in declared if is_imported(each.make_recipe(), each.variables)]:
        trust = {name: variables[name] for name in variables.keys() & {"MODELKILN_TRUSTED_KEYS"}}
        for each in imported:
            each.package_variables = {"MODELKILN_PACKAGE": variables.get("MODELKILN_PACKAGE") or str(package), **trust}
            # No package is recorded here, so its requirements fall on each import.
            if required := requirements.required_by(variables):
                both = ",".join((*requirements.required_by(each.variables), *required))
                each.variables = {**each.variables, requirements.VARIABLE: both}
    if imported or not declared:
        return SCons.Node.NodeList(nodes)

    # A folder that SCons knew as one would be built from its entries, so the node is the manifest inside it.
    is_archive = package.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))
    node = env.fs.File(str(package if is_archive else package / "manifest.json"))
    from modelkiln.shipping.packages.record import is_recorded, record

    def arguments() -> tuple[Any, ...]:
        paths, key = [each.recipe.output for each in declared], file_named(variables, "MODELKILN_SIGNING_KEY", root)
        return package, paths, root, environment.session_for(variables), version, key

    def write() -> None:
        if not is_recorded(*arguments()):
            environment.session_for(variables).report(record(*arguments()))

    announce = in_dry_runs(f"{display_path(package)}: would be recorded")
    built = add_action(
        env, [node], for_qcom, BuildAction(write, announce, lambda: not is_recorded(*arguments()), package)
    )
    if GetOption("clean") and not is_archive and node.exists():
        names = ("artifacts", "manifest.json.sig", "evidence.json", "evidence.json.sig")
        env.Clean(built, [str(package / name) for name in names])
    return built
