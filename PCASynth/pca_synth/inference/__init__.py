"""Trained models, and segmenting scans with them."""
