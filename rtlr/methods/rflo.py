"""Random feedback local online learning."""

from dataclasses import dataclass
from typing import Literal

from rtlr.methods.local import _LocalRule


@dataclass(frozen=True)
class RFLO(_LocalRule):
    """Each weight's trace follows only its own unit's leak. The recurrent weights drop out of D.

        p[j, i] = (1 - leak) * p[j, i] + leak * slope[i] * input[j]
        gradient[j, i] = (B @ dy)[i] * p[j, i]

    A unit's memory, and an elementwise connection to itself, carry the trace as a leak does.

    Cost: O(n^2) time and memory for n units.
    Bias: it sees no credit that passes from one unit to another through time, so it wants leaky
    units. With symmetric feedback it is exact for one layer of units that feed only themselves.

    Args:
        feedback: B is a fixed "random" matrix, or the forward weights, "symmetric".
        seed: of the random matrices, whose variance is 1 / fan-in.

    References:
        Murray (2019), Local online learning in recurrent networks with random feedback.
    """

    feedback: Literal["symmetric", "random"] = "random"
