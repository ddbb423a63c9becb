"""Solvers and nets, as protobuf messages that know their place in the text."""

from protofit.model.model import File, Model, Seen, Shape, portable_path
from protofit.model.net import Layer, Net, Phase
from protofit.model.section import Section
from protofit.model.solver import Solver
