"""Synthetic cases, whole or as training patches."""
