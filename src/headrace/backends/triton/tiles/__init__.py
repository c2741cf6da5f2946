"""Tile sizes, and the rules that choose among them: `matmul` and `attention` hold the tables."""
