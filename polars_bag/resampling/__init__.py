"""Resampling: plans, refits, and frames of per-replicate scores."""
