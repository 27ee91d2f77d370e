site_name: httpx-resilience
site_description: Deadlines, circuit breakers, bulkheads and fallbacks for httpx.
strict: true

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: true

nav:
  - Start:
      - index.md
      - flow.md
      - policies.md
      - tuning.md
      - migrating.md
  - Protections:
      - deadlines.md
      - breaker.md
      - overload.md
      - rate-limit.md
      - retry.md
      - hedge.md
      - load-shedding.md
  - Fallbacks:
      - fallbacks.md
      - last-good.md
      - failover.md
      - outbox.md
  - Running it:
      - testing.md
      - operations.md
      - fleets.md
      - connections.md
  - Reference:
      - differences.md
      - performance.md
      - soak.md
      - api.md
      - architecture.md
      - outbox-format.md
