"""A third party's module whose name begins as vLLM's does."""

import toy_connectors


class DictConnector(toy_connectors.DictConnector):
    pass
