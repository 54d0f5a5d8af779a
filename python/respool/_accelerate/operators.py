"""vouch."""

from contextlib import suppress
from typing import TypeVar

import torch

from respool._common.arguments import name_of
from respool._loader.load import EngineUnavailable, engine, is_disabled

_Operator = TypeVar("_Operator")


def vouch(operator: _Operator) -> _Operator:
    """Lets plans call an operator that respool cannot see into, with all of its overloads. Returns `operator`.

    It must only read and write its arguments as its schema says, return new tensors and draw no random numbers: warm-up
    runs it more often than eager would. Takes what `torch.library.custom_op` makes, or an operator of `torch.ops`.
    """
    packet = getattr(operator, "_opoverload", operator)
    packet = packet.overloadpacket if isinstance(packet, torch._ops.OpOverload) else packet
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        raise TypeError(
            f"respool.vouch takes an operator, not {name_of(operator)}. Wrap a function with torch.library.custom_op."
        )
    if not is_disabled():
        with suppress(EngineUnavailable):  # `accelerate` says why
            engine().vouch_for(packet._qualified_op_name)
    return operator
