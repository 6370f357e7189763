"""Recipes, keys, receipts and the pipeline that every artifact goes through. Standard library only."""
