"""Each kind of head as it is trained: its network, its paper's loss, and the layout that it is saved in."""

from forerun.train.methods.base import Network
from forerun.train.methods.dspark import DSpark
from forerun.train.methods.eagle import Eagle
from forerun.train.methods.eagle3 import Eagle3
from forerun.train.methods.medusa import Medusa
from forerun.train.methods.mtp import ParallelHeads, SequentialModules

METHODS: dict[str, type[Network]] = {
    "medusa": Medusa,
    "eagle": Eagle,
    "eagle3": Eagle3,
    "dspark": DSpark,
    "mtp": SequentialModules,
    "mtp-parallel": ParallelHeads,
}
