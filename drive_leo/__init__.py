"""Teach a model to answer questions about driving video."""
