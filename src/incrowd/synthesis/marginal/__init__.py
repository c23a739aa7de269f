"""The default synthesizer: select small tables, measure them, and fit a chain of conditionals."""
