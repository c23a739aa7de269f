"""Masks of real rows. None of them has an ε."""
