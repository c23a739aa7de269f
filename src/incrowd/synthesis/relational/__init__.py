"""Rows given their parent: child tables, event logs and several rows a person."""
