"""`python -m httpx_resilience`."""

from ._cli import main

raise SystemExit(main())
