"""The workers of `modelkiln diff`. They call artifacts as users do, and so work on any tinygrad tree."""
