"""Client CPU for each request, beside other clients. See docs/performance.md."""
