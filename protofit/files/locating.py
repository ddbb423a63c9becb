"""The old place of `Locator`."""

from protofit.files.reading import Locator

__all__ = ["Locator"]
