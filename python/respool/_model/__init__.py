"""Walks and edits a model's objects."""
