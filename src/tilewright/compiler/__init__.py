"""The only user of Triton's internals: its compiler, its interpreter and its driver."""
