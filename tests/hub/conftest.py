from tests.hub.server import hub  # noqa: F401
