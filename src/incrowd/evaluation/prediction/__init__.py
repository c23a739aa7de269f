"""Models trained on real and on protected rows."""
