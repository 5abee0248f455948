"""Pre-alignment and dual-force demons."""
