"""Timing freqdg beside its alternatives, each checked first: for `freqdg bench`, and for the project's benchmark."""
