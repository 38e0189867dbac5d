"""The product in Gluon, for Hopper: a role that loads, and warpgroups that multiply."""
