"""Picks a token from each row of logits, without sorting the row.

A token's score is its logit after the penalty and the temperature, and its weight is exp(score - the row's top score).
Sampling is a race: of the tokens that the filters keep, the one with the highest ratio of weight to noise wins.
One kernel summarises each group of neighbouring tokens, and a second revisits only the groups that can hold the winner.
"""

from tilewright.kernels.sampler.planning import MAX_VOCAB, Options, launch
