"""All that touches the disk: loading, writing, diffs, data sets and weights."""

from protofit.files.changes import Change
from protofit.files.data_files import DataFiles, DataMissing, DataRefused, DataUnread
from protofit.files.loading import load
from protofit.files.locating import Locator, exists, short
from protofit.files.reading import Input, read_file
from protofit.files.transaction import replace_files
from protofit.files.writing import Written

__all__ = [
    "Change",
    "DataFiles",
    "DataMissing",
    "DataRefused",
    "DataUnread",
    "Input",
    "Locator",
    "Written",
    "exists",
    "load",
    "read_file",
    "replace_files",
    "short",
]
