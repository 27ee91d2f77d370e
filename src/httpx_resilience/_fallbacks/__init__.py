"""Answering a call when its upstream does not: the chain and its providers."""
