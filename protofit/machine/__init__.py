"""What a model is to run on: the cards, the Caffe, their profile and the budget."""

from protofit.machine.cards import Gpu, GpuProcess, gpus
from protofit.machine.installation import Caffe, find_caffe
from protofit.machine.target import Target, find_target
