"""Kinds, bounds, bins and categories, found privately."""
