"""The default device and its audit."""
