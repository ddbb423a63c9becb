"""Protobuf's text format without a schema: fields that know their bytes, and lossless edits."""

from protofit.text.document import Add, Document, Edit, Remove, Replace, distinct
from protofit.text.nodes import Node, Source
from protofit.text.values import Value, Word, decode, encode, text_of, texts_of
