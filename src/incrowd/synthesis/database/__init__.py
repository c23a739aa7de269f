"""Related tables around their statistical model: keys, public tables, rules and derivations."""
