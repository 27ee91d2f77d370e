"""One slow service, met by stock httpx and by `ResilientTransport` side by side."""
