"""The fake model, whose KV says whose it is."""

from kvconform.model.forward import Model, Work, page_bytes

__all__ = ["Model", "Work", "page_bytes"]
