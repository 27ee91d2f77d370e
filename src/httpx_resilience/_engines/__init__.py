"""The ways to put one attempt on the wire."""
