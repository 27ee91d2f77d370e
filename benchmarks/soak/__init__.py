"""A long run against upstreams that misbehave, on real loopback sockets."""
