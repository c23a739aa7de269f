"""Credit for conversions by channel, from an event log, through the private session."""
