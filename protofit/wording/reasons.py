"""Why a layer's place in its net ties it to the batch. A rule gives the reasons of its own type.

Each ends a sentence that starts with the layer's name.
"""

UNSCALABLE = (
    "gives a summed loss in a blob that another layer uses too, so no loss_weight makes up for the "
    "batch exactly"
)
SPOILS = "writes values of its own over a gradient (a bug in Caffe), and they add up over the batch"
WEARS_OUT = (
    "works in place on a constant that Caffe fills only once, so each pass changes it further"
)
FEEDS_ON = (
    "works on a figure for the whole batch, so its result depends on which samples come together"
)
SUMS = "gives a sum over the batch, which shrinks and grows with it"
LISTS = "gives a value for each place in the batch, and a test prints the mean of each place"
FEEDS_BACK = "takes its mean and variance from each test batch, and training then uses them"
REWEIGHTED = "is in a test net too, so its scaled loss_weight changes the loss that a test prints"
KNOWN_AT_ONE_BATCH = "has known shapes only at this batch"


def sees_groups(reason: str) -> str:
    return f"sees whole groups of samples as its batch, and {reason}"
