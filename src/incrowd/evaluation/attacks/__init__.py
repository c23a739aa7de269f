"""Attacks on a protected table."""
