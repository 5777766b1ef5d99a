"""Stages from MathOptFormat."""
