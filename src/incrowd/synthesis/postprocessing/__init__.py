"""Generators that wrap another, to meet rules, lifts or coefficients."""
