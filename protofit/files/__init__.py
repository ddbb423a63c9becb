"""All that touches the disk: loading, writing, diffs, data sets and weights."""

from protofit.files.changes import Change
from protofit.files.data_files import DataFiles, DataMissing, DataRefused, DataUnread
from protofit.files.loading import load
from protofit.files.reading import Input, Locator, exists, read_file, short
from protofit.files.writing import Contents, Written, replace_files, replaced_notices
