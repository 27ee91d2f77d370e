"""From a request to its partition, and through one attempt there."""
