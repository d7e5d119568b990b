"""Replays that share one import of the libraries: a warm Python forks for each."""
