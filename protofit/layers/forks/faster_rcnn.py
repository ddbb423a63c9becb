"""The Python layers of py-faster-rcnn and py-R-FCN, whose sizes come from a configuration.

Each is counted at the most that it can give, since Caffe's buffers never shrink.
"""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar, Iterable, Sequence

from protofit.files.config import DEFAULTS, FILE
from protofit.layers.blob import FLOAT, Buffer, show
from protofit.layers.data_rule import DataRule
from protofit.layers.inputs import Input
from protofit.layers.rule import Context, OnHost, Rule, Slot, rule, variant
from protofit.layers.unknown import count_in, in_param_str
from protofit.model import Layer, Net, Shape
from protofit.notices import counted

REGION = 5  # The image, and four corners.

_STAND_IN_IMAGE = (1, 3, 224, 224)
_STORED_PROPOSALS = 2000  # For one image, where they are read from a file.
_TRUE_BOXES = 100  # More than an image of VOC or COCO has.
_BOXES_PER_MASK = 64


class Configured(Rule):
    """`used` has the settings that its sizes came from."""

    read_from = "rbgirshick/py-faster-rcnn"

    def __init__(self, layer: Layer, context: Context) -> None:
        super().__init__(layer, context)
        self.used: dict[str, Any] = {}

    def setting(self, key: str) -> Any:
        self.used[key] = self.context.config.get(key, DEFAULTS[key])
        return self.used[key]

    def largest_image(self, section: str, mixed: bool = False) -> Shape:
        """Upright and wide images in one batch are `mixed`, and padded to a square."""
        longer = self.setting(f"{section}.MAX_SIZE")
        shorter = min(max(self.setting(f"{section}.SCALES")), longer)
        return 3, longer if mixed else shorter, longer

    def given_regions(self, top: str) -> int:
        return prod(self.context.given.get(top, (0,))) // REGION


class ConfiguredData(Configured, DataRule):
    def say_what_is_counted(self, section: str, images: Shape, more: str = "") -> None:
        file = self.context.config.get(FILE)
        origin = f"the largest that {file or 'the default configuration'} allows"
        if f"{section}.SCALES" not in self.used:
            origin = "as --data-shape says"
        edited = "the batch and iter_size are" if self.training else "the input is"
        yours = "" if file else ". Give your own with --config FILE"
        self.say_batch_is_elsewhere(
            f"is counted with {counted(images[0], 'image')} of {show(images[2:])}",
            f", {origin}{more}. The sizes come from py-faster-rcnn's configuration "
            f"({section}.SCALES and {section}.MAX_SIZE), so {edited} not edited{yours}",
        )


class PythonLayer(Configured, OnHost):
    """A fork's layer of the same name, in another module or with other blobs, is not this one."""

    may_be_python = True
    module: ClassVar[str]
    regions_top: ClassVar[int | None] = None  # The labels and the boxes follow it.

    @classmethod
    def recognises(cls, layer: Layer) -> bool:
        counts = (len(layer.bottoms), cls.bottom_range), (len(layer.tops), cls.top_range)
        return layer.param.python_param.module.endswith(cls.module) and all(
            least <= count <= most for count, (least, most) in counts
        )

    def matches(self) -> bool:
        return self.recognises(self.layer) and self._has_the_usual_tops()

    def _has_the_usual_tops(self) -> bool:
        """Not if another top is read as the regions, or as their labels."""
        if self.regions_top is None:
            return True
        tops = self.layer.tops
        regions, labels = (tops[self.regions_top + step :][:1] for step in (0, 1))
        for reader in self.context.net.layers:
            label = (
                reader.bottoms[-1] if reader.type == "SoftmaxWithLoss" and reader.bottoms else None
            )
            if any(
                name in tops and name not in own
                for name, own in ((regions_read_by(reader), regions), (label, labels))
            ):
                return False
        return len(tops) < 5 or "num_classes" in self.layer.text("python_param.param_str")

    def targets(self, regions: int, classes: int) -> list[Shape]:
        """The regions, their labels, their boxes, and two kinds of weights for those."""
        shapes: list[Shape] = [(regions, REGION), (regions,), *[(regions, 4 * classes)] * 3]
        is_rfcn = _position_sensitive(self.context.net)
        return [(*shape, 1, 1, 1)[:4] for shape in shapes] if is_rfcn else shapes

    def classes(self) -> int:
        written = in_param_str(self.layer.text("python_param.param_str"), "num_classes")
        classes = count_in(written)
        self.require(classes, "needs num_classes above zero in its param_str")
        return classes or 0


@rule("RoIDataLayer")
class RoiData(PythonLayer, ConfiguredData):
    """The tops tell whether the net proposes its own regions, and then it takes one image."""

    module = "roi_data_layer.layer"
    bottom_range = (0, 0)
    top_range = (3, 6)
    regions_top = 1
    needs_script = True

    @classmethod
    def recognises(cls, layer: Layer) -> bool:
        return super().recognises(layer) and len(layer.tops) in (3, 6)

    def set_up(self) -> list[Shape]:
        proposes = len(self.top) == 3 and _has(self.context.net, AnchorTarget, Proposal)
        count = 1 if proposes else self._images()
        # Images are grouped by their shape in pairs.
        mixed = count > 2 or (count == 2 and not self.setting("TRAIN.ASPECT_GROUPING"))
        sample = self.context.given.get(self.layer.tops[0]) or self.largest_image("TRAIN", mixed)
        images = (count, *sample)
        self.say_what_is_counted("TRAIN", images)
        if proposes:
            return [images, (1, 3), (_TRUE_BOXES, 5)]
        regions = self.given_regions(self.layer.tops[1]) or self.setting("TRAIN.BATCH_SIZE")
        if regions < 0:
            regions = count * _STORED_PROPOSALS
        self.require(
            regions % count == 0, f"cannot share {regions} regions equally among {count} images"
        )
        return [images, *self.targets(regions, 2 if self._is_agnostic() else self.classes())]

    def forward(self) -> None:
        self.fill_on_host()

    def _images(self) -> int:
        """The scripts that train in stages set it themselves, whatever the configuration says."""
        if _position_sensitive(self.context.net):
            return 1
        in_stages = any("rpn_cls_score" in layer.tops for layer in self.context.net.layers)
        return 2 if in_stages else int(self.setting("TRAIN.IMS_PER_BATCH"))

    def _is_agnostic(self) -> bool:
        """R-FCN's TRAIN.AGNOSTIC must agree with the net, which then has two boxes of 4 values."""
        poolings = _position_sensitive(self.context.net)
        return any(each.integer("psroi_pooling_param.output_dim") == 8 for each in poolings)


@rule("AnchorTargetLayer")
class AnchorTarget(PythonLayer):
    module = "rpn.anchor_target_layer"
    bottom_range = (3, 4)
    top_range = (4, 4)

    def set_up(self) -> list[Shape]:
        _, scores, height, width = self.nchw(self.bottom[0])
        anchors = scores // 2
        return [(1, 1, anchors * height, width), *[(1, 4 * anchors, height, width)] * 3]


@rule("ProposalLayer")
class Proposal(PythonLayer):
    module = "rpn.proposal_layer"
    bottom_range = (3, 3)
    top_range = (1, 2)

    def set_up(self) -> list[Shape]:
        section = "TRAIN" if self.training else "TEST"
        self.boxes = _at_most(
            self.bottom[1].count // 4, self.setting(f"{section}.RPN_PRE_NMS_TOP_N")
        )
        regions = self.given_regions(self.layer.tops[0]) or _at_most(
            self.boxes, self.setting(f"{section}.RPN_POST_NMS_TOP_N")
        )
        return [(regions, REGION), (regions, 1)]

    def forward(self) -> None:
        if self.setting("USE_GPU_NMS"):  # The boxes, and a bit for each pair of them.
            masks = -(-self.boxes // _BOXES_PER_MASK)
            size = self.boxes * (REGION * FLOAT + masks * _BOXES_PER_MASK // 8)
            self.buffers.append(Buffer("scratch", size, touched=True))


@rule("ProposalTargetLayer")
class ProposalTarget(PythonLayer):
    module = "rpn.proposal_target_layer"
    bottom_range = (2, 2)
    top_range = (5, 5)
    regions_top = 0

    def set_up(self) -> list[Shape]:
        candidates = sum(blob.count // REGION for blob in self.bottom)
        regions = self.given_regions(self.layer.tops[0]) or _at_most(
            candidates, self.setting("TRAIN.BATCH_SIZE")
        )
        return self.targets(regions, self.classes())


def _is_resized_by_the_script(input_rule: Rule) -> bool:
    net = input_rule.context.net
    inputs = [layer for layer in net.data_layers if layer.type == "Input"]
    if not any(top in ("im_info", "rois") for layer in inputs for top in layer.tops):
        return False
    shapes = [tuple(shape.dim) for layer in inputs for shape in layer.param.input_param.shape]
    if _has(net, Proposal):
        return _STAND_IN_IMAGE in shapes or bool(input_rule.context.config)
    return _STAND_IN_IMAGE in shapes and (1, REGION) in shapes


@variant(Input, when=_is_resized_by_the_script)
class ResizedInput(ConfiguredData, Input):
    """A test net declares 224×224 and one region, and the script puts the real sizes in."""

    def set_up(self) -> Sequence[Shape | None]:
        shapes = dict(zip(self.layer.tops, super().set_up()))
        free = {name: shape for name, shape in shapes.items() if name not in self.context.given}
        stored = "" if _has(self.context.net, Proposal) else "rois"
        more = ""
        if stored in free:
            more = f", and {_STORED_PROPOSALS} regions (or --data-shape rois=N,5)"
            shapes[stored] = (_STORED_PROPOSALS, REGION)
        for name, shape in shapes.items():
            if shape and len(shape) == 4 and shape[1] == 3:
                if name in free:  # With stored regions, all the scales go in at once.
                    count = len(self.setting("TEST.SCALES")) if stored else 1
                    shapes[name] = shape = (count, *self.largest_image("TEST"))
                self.say_what_is_counted("TEST", shape, more)
        return list(shapes.values())

    def batch_slots(self) -> list[Slot]:
        return []

    def size_slots(self) -> list[Slot]:
        return []


def regions_read_by(layer: Layer) -> str | None:
    """The bottom that lists regions, if it pools them. Every fork's has one of these fields."""
    fields = layer.view.walk() if layer.foreign and len(layer.bottoms) > 1 else ()
    pools = any(node.name.startswith(("spatial_scale", "pooled_")) for node in fields)
    return layer.bottoms[1] if pools else None


def is_configured(rules: Iterable[Rule]) -> bool:
    """Whether they are py-faster-rcnn's. Only its own script can run them at their real sizes."""
    return any(isinstance(each, Configured) for each in rules)


def settings_used(rules: Iterable[Rule]) -> dict[str, Any]:
    """What these rules took from the configuration."""
    own = (each.used for each in rules if isinstance(each, Configured))
    return {key: value for used in own for key, value in used.items()}


def counts_regions(context: Context) -> bool:
    """Whether the net's number of regions comes from a rule in this module."""
    return _has(context.net, RoiData, Proposal) or any(
        layer.type == "Input" and _is_resized_by_the_script(Input(layer, context))
        for layer in context.net.data_layers
    )


def _has(net: Net, *kinds: type[PythonLayer]) -> bool:
    layers = (layer for layer in net.layers if layer.type == "Python")
    return any(kind.recognises(layer) for layer in layers for kind in kinds)


def _position_sensitive(net: Net) -> list[Layer]:
    return [layer for layer in net.layers if layer.type == "PSROIPooling"]


def _at_most(count: int, limit: int) -> int:
    return count if limit < 0 else min(count, limit)
