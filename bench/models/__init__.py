"""Whole models of a real shape, with seeded weights: in transformers, and in vLLM."""
