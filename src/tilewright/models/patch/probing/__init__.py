"""Finds out what a small module or function computes, by running it, and notices when that may have changed."""
