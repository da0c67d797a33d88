"""`load_subject`, for a factory that wraps a bundled subject."""

from kvconform.config.plugins import load_subject

__all__ = ["load_subject"]
