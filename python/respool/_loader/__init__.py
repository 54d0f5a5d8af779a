"""Finds, builds and loads the extensions."""
