"""The PCASynthSegment module."""
