"""`load_weights`, meta models and `clear_memory`."""
