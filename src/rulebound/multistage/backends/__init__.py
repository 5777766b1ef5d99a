"""Stages and windows as programs, and why one failed."""
