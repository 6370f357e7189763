"""`env.ReleaseBundle` and `env.ReleaseIndex`."""

import functools
from pathlib import Path
from typing import Any

from modelkiln.app.options import chunk_size
from modelkiln.app.variables import as_built_with, file_named
from modelkiln.base.signing import SIGNING_KEY_VARIABLE
from modelkiln.core.pipeline import naming
from modelkiln.core.session import Session
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.actions import BuildAction, add_action, in_dry_runs
from modelkiln.shipping.archive import holds
from modelkiln.shipping.release.admit import SessionWith
from modelkiln.shipping.release.bundle import Bundle, is_current, write_bundle
from modelkiln.shipping.release.index import index_bytes, write_index
from modelkiln.shipping.release.needs import checked_gpu
from modelkiln.shipping.release.provenance import checked_target


def release_bundle(
    env: Any,
    target: Any,
    artifacts: Any,
    *,
    targets: Any = (),
    chunks: bool | int = False,
    signing_key: Any = None,
    hub_folder: Any = None,
    files: Any = (),
    require_files: Any = (),
    require_files_from: Any = (),
    name: str = "",
    version: str = "",
    gpus: Any = (),
    root: Any = None,
) -> Any:
    output, variables = environment.output_path(env, target), environment.variables_of(env)
    with naming(output):
        others = [env.Entry(str(each) if isinstance(each, Path) else each) for each in env.Flatten([files])]
        nodes = [environment.one_file(env, artifact, "an artifact") for artifact in env.Flatten([artifacts])]
        lists = [environment.one_file(env, each, "a list of files") for each in env.Flatten([require_files_from])]
        bundle = Bundle(
            output=output,
            artifacts=tuple(Path(str(environment.source_path(node)).removesuffix(".chunkmanifest")) for node in nodes),
            targets=tuple(checked_target(str(getattr(each, "name", each))) for each in env.Flatten([targets])),
            chunk_size=chunk_size(chunks),
            signing_key=_signing_key(env, signing_key),
            hub_folder=_folder(env, hub_folder) if hub_folder else None,
            files=tuple(
                Path(each.get_abspath()) if each.has_builder() else environment.any_path(env, each) for each in others
            ),
            required_files=tuple(map(str, env.Flatten([require_files]))),
            required_lists=tuple(map(environment.source_path, lists)),
            name=name,
            version=version,
            gpus=tuple(map(checked_gpu, env.Flatten([gpus]))),
            top=_folder(env, root) if root else None,
        )

    def sessions() -> tuple[Session, SessionWith]:
        return (session := environment.session_for(variables)), functools.partial(as_built_with, session)

    def write() -> None:
        environment.session_for(variables).report("\n".join(write_bundle(bundle, *sessions())[1]))

    node = env.fs.File(str(output))
    step = BuildAction(
        write, in_dry_runs(f"{node}: would be bundled"), lambda: not is_current(bundle, *sessions()), output
    )
    parts = [part for file in nodes for part in environment.source_nodes(env, environment.built_as(env, file))]
    return add_action(env, [node], [*parts, *others, *lists], step)


def release_index(env: Any, target: Any, bundles: Any, *, signing_key: Any = None) -> Any:
    output, variables = environment.output_path(env, target), environment.variables_of(env)
    with naming(output):
        nodes = [environment.one_file(env, bundle, "a bundle") for bundle in env.Flatten([bundles])]
        listed = output, [*map(environment.source_path, nodes)], _signing_key(env, signing_key)

    def write() -> None:
        session = environment.session_for(variables)
        session.report(write_index(*listed, session)[1])

    def is_stale() -> bool:
        return not holds(output, [index_bytes(*listed, environment.session_for(variables))])

    node = env.fs.File(str(output))
    return add_action(
        env, [node], nodes, BuildAction(write, in_dry_runs(f"{node}: would be written"), is_stale, output)
    )


def _signing_key(env: Any, given: Any) -> Path | None:
    if given:
        return environment.any_path(env, given)
    return file_named(environment.variables_of(env), SIGNING_KEY_VARIABLE, Path(env.Dir("#").get_abspath()))


def _folder(env: Any, given: Any) -> Path:
    return Path(env.Dir(str(given) if isinstance(given, Path) else given).get_abspath())
