"""The protections themselves. They know nothing of httpx or sockets."""
