"""Estimates and their intervals. Nothing here knows of models or benchmarks."""
