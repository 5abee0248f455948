"""Speed and accuracy, measured beside peers. Not part of the tests."""
