"""An interpreter for the tests, in which `-m pca_synth...` is a fork of a process that has imported the engine.

The panels start the engine for each action, and its imports would take over half of their tests' time.
"""
