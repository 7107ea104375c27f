"""The results folder: the only code that knows its format. See docs/results.md."""

from pytest_specdec.store.files import Files, LocalFiles
from pytest_specdec.store.folder import FORMAT, Index, Store

__all__ = ["FORMAT", "Files", "Index", "LocalFiles", "Store"]
