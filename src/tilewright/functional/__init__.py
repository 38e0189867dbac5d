"""Functions that users call on tensors, with their autograd and torch.compile rules."""
