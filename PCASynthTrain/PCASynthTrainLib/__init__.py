"""The PCASynthTrain module."""
