"""Solvers, nets and their data, as protobuf messages that know their place in the text."""

from protofit.model.changes import Change
from protofit.model.data_files import DataFiles, Shape
from protofit.model.files import File, Input
from protofit.model.loading import load
from protofit.model.model import Mode, Model, Tests
from protofit.model.net import Layer, Net, Phase
from protofit.model.section import Section
from protofit.model.solver import Solver
from protofit.model.writing import Written

__all__ = [
    "Change",
    "DataFiles",
    "File",
    "Input",
    "Layer",
    "Mode",
    "Model",
    "Net",
    "Phase",
    "Section",
    "Shape",
    "Solver",
    "Tests",
    "Written",
    "load",
]
