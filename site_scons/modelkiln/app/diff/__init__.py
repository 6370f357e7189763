"""`modelkiln diff`: what a new model, target or tinygrad does to the artifacts."""
