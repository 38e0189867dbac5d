"""A stable radix sort, from the lowest byte of the keys to the highest.

A line that fits in one tile is sorted by one program. A longer one takes three steps for each byte: count the digits
of each tile, sum the counts across the line's tiles, and scatter. No program waits for another.
"""
