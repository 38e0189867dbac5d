"""The gated delta rule: chunked for training and prefill, and token by token for decoding.

Each head has a state S of [key size, value size]. For each token:

    S = exp(g) * S;   error = v - S.T @ k;   S = S + beta * outer(k, error);   out = scale * S.T @ q

Within a chunk, the errors solve one triangular system. With D[i, j] the decay from token j to token i, `a` the decay
from the chunk's start, and `e` the decay to its end:

    inverse = (I + strictly_lower(K @ K.T * D) * beta) ** -1      scores = lower(scale * Q @ K.T * D) * beta
    errors = inverse @ (V - a * K @ S)
    out = scale * a * Q @ S + scores @ errors
    S = a[-1] * S + K.T @ (e * beta * errors)

The first line needs no state, so all chunks compute it at once. A scan over each sequence's chunks does the rest.
Normalising q and k only scales rows and columns here, so the products take q and k as they are stored.

The forward saves nothing. The backward repeats it to get the errors and each chunk's state, which are four times the
size of v together with the matrices.
"""

from tilewright.kernels.delta_rule.planning import Ends, backward, forward
from tilewright.kernels.delta_rule.problem import LARGEST_HEAD, DeltaProblem
