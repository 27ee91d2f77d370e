# Check changes with: promtool test rules alerts_test.yml
groups:
  - name: httpx-resilience
    rules:
      # Retries and hedges are attempts too, and a refused call makes none.
      - record: partition:httpx_resilience_calls:rate5m
        expr: |
          sum by (job, transport, partition) (rate(httpx_resilience_attempts_total[5m]))
            + sum by (job, transport, partition) (rate(httpx_resilience_refusals_total[5m]))
            - sum by (job, transport, partition) (rate(httpx_resilience_retries_total[5m]))
            - sum by (job, transport, partition) (rate(httpx_resilience_hedges_total[5m]))

      # Only a call moves a circuit, so one that nobody calls stays open harmlessly.
      # Among the many hosts of a crawl, which share "other", some are always down.
      - alert: UpstreamCircuitOpen
        expr: |
          sum by (job, transport, partition) (httpx_resilience_circuits{state!="closed", partition!="other"})
            > sum by (job, transport, partition) (httpx_resilience_forced_circuits)
          and
          sum by (job, transport, partition) (rate(httpx_resilience_refusals_total{reason="circuit_open"}[5m])) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} refuses calls to {{ $labels.partition }}: its circuit is open."

      - alert: UpstreamFailing
        expr: |
          sum by (job, transport, partition) (rate(httpx_resilience_attempts_total{outcome="failure"}[5m]))
            / sum by (job, transport, partition) (rate(httpx_resilience_attempts_total{outcome!="neutral"}[5m]))
            > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts at {{ $labels.partition }} fail."

      - alert: UpstreamSaturated
        expr: |
          sum by (job, transport, partition) (rate(httpx_resilience_refusals_total{reason!="circuit_open"}[5m]))
            / partition:httpx_resilience_calls:rate5m
            > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.partition }} get no slot or token in time."

      - alert: UpstreamOnFallback
        expr: |
          sum by (job, transport, partition) (rate(httpx_resilience_fallbacks_total[5m]))
            / partition:httpx_resilience_calls:rate5m
            > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A fallback answers {{ $value | humanizePercentage }} of the calls to {{ $labels.partition }}."

      - alert: UpstreamCircuitForced
        expr: sum by (job, transport, partition) (httpx_resilience_forced_circuits) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The circuit of {{ $labels.partition }} has been held by hand for an hour."

      # A process can give up on a request before its first scrape. The counter then
      # starts above zero, which increase() does not see.
      - alert: OutboxDeadLetters
        expr: |
          sum by (job, transport, partition) (
            increase(httpx_resilience_outbox_letters_total{outcome="dead"}[1h]) > 0
            or httpx_resilience_outbox_letters_total{outcome="dead"} > 0
              unless httpx_resilience_outbox_letters_total{outcome="dead"} offset 1h
          )
        labels:
          severity: critical
        annotations:
          summary: "An outbox gave up on a request to {{ $labels.partition }}."
