"""Follows a model that reads tensors' values in Python: to assert, to branch, or as numbers and sizes."""
