"""The toy compiler's task. Workers import this file, so it imports little."""

import importlib

from modelkiln.core.job import Task


class Call(Task):
    module: str
    function: str
    arguments: dict | None = None

    def run(self):
        return getattr(importlib.import_module(self.module), self.function)(self.arguments)
