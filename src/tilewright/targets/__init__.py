"""Hardware as data. Nothing here needs a GPU."""

from tilewright.targets.detection import Chip, for_chip, for_interpreter, interpreting, overriding_profile
from tilewright.targets.lookup import target as named
from tilewright.targets.profiles import GFX942, INTERPRETER, NAMED, SM90
from tilewright.targets.target import PointwiseTiles, ReductionTiles, RowTiles, Target
from tilewright.targets.vendors import VENDORS
