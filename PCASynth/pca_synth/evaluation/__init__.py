"""Scores of contours against a reference."""
