"""A FastAPI shop that keeps selling while its upstreams fail."""
