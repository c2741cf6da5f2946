"""Moves cache pages: to and from the shared pool, and from a prefill instance to a decode instance.

The unit is one head of one page of a cache group, which is the same run of bytes however the cache is sharded.
Any failure means only that the tokens are computed instead.
"""
