"""Running the extension's tests and benchmarks in the Slicer application, in place of the harness."""
