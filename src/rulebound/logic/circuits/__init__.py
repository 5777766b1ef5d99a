"""Hardened networks as data: simplification, the bit-sliced engine and the saved file."""
