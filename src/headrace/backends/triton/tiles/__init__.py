"""Tile sizes, and the rules that choose among them: `matmul`, `attention` and `delta_net` hold the tables."""
