"""Run time over families of models, beside the runtime that users would pick instead."""
