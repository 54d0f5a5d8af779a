"""`inspect_compile`."""
