"""Small models made from a seed, and a judge of their exports. `tests/generated_models.py` runs them."""
