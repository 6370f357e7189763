"""The script that a server or a spawned job starts as: `python bootstrap.py SOCKET_FD CONFIG_JSON`.

It runs under the recipe's interpreter, where modelkiln need not be installed.
"""

import importlib.util
import json
import os
import sys


def main() -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # this folder. Python 3.10, which Jetson has, lacks -P.
    package = (config := json.loads(sys.argv[2]))["package"]
    # By location, not through sys.path: the package's neighbours may belong to another Python.
    spec = importlib.util.spec_from_file_location(
        "modelkiln", os.path.join(package, "__init__.py"), submodule_search_locations=[package]
    )
    assert spec is not None and spec.loader is not None
    sys.modules["modelkiln"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["modelkiln"])

    from modelkiln.workers.process.server import serve

    serve(int(sys.argv[1]), config)


if __name__ == "__main__":
    main()
