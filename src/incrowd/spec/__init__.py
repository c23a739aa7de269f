"""Schemas, formulas and queries, as plain frozen data."""
