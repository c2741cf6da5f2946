"""Moves cache pages: to and from the shared pool, and from a prefill instance to a decode instance.

The unit is one KV head of one page, which is the same run of bytes however the cache is sharded.
Any failure means only that the tokens are computed instead.
"""
