"""Overload, with open-loop load: arrivals never wait for answers."""
