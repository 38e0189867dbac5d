"""When cuDNN's attention is quicker than ours, with its set-up counted.

cuDNN takes 60 to 200 ms over each shape that it has not seen, in each direction. A planner has no memory, so that a
call's bits do not depend on earlier calls. It therefore judges by the shape itself whether it will come again.
"""

from __future__ import annotations

# Above these, cuDNN's kernel saves more GPU time than its call costs the host. Ours keeps up longer when causal.
_MAX_FLOPS, _MAX_CAUSAL_FLOPS = 3e9, 8e9
_REPAYS_SET_UP = 1e13  # flops. The layers of one pass then save as much time as the set-up takes
_ROUND_LENGTH = 512  # a program chose such a length, and did not get it from its data


def cudnn_is_quicker(q_len: int, kv_len: int, flops: int, *, causal: bool, masked: bool, training: bool) -> bool:
    if masked or flops <= (_MAX_CAUSAL_FLOPS if causal else _MAX_FLOPS):  # ours skips the tiles that a mask hides
        return False
    is_prompt = causal and not training  # its length is round only by chance
    return flops > _REPAYS_SET_UP or (not is_prompt and q_len % _ROUND_LENGTH == 0 and kv_len % _ROUND_LENGTH == 0)
