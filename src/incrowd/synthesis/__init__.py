"""Generators of synthetic rows, fitted to noisy answers."""
