"""The parts of `LoadShedder` that read and write ASGI."""
