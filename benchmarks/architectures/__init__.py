"""Public architectures from four libraries, beside plain eager: `python -m benchmarks.architectures`."""
