"""What users configure: policies, each protection's settings, and providers."""
