"""All that touches the disk: loading, writing, diffs, data sets and weights."""

from protofit.files.changes import Change
from protofit.files.data_files import DataFiles
from protofit.files.loading import load
from protofit.files.locating import exists, short
from protofit.files.reading import Input, read_file
from protofit.files.transaction import replace_files
from protofit.files.writing import Written

__all__ = [
    "Change",
    "DataFiles",
    "Input",
    "Written",
    "exists",
    "load",
    "read_file",
    "replace_files",
    "short",
]
