"""Whole problems from StochOptFormat."""
