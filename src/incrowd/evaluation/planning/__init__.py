"""Forecasts and trials for choosing ε."""
