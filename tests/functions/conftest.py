from tests.support.clients import backend, own_store  # noqa: F401
