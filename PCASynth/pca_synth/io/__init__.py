"""Files in, arrays out: the only package that knows about file formats."""
