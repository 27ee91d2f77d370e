rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an open circuit alerts only while it lasts and refuses calls
    interval: 1m
    input_series:
      - series: httpx_resilience_circuits{job="shop", partition="down", state="open"}
        values: 1x70
      - series: httpx_resilience_forced_circuits{job="shop", partition="down"}
        values: 0x70
      - series: httpx_resilience_refusals_total{job="shop", partition="down", reason="circuit_open"}
        values: 0+60x70
      - series: httpx_resilience_circuits{job="shop", partition="blip", state="open"}
        values: 0 1 0x68
      - series: httpx_resilience_forced_circuits{job="shop", partition="blip"}
        values: 0x70
      - series: httpx_resilience_refusals_total{job="shop", partition="blip", reason="circuit_open"}
        values: 0 60x69
      - series: httpx_resilience_circuits{job="shop", partition="unused", state="open"}
        values: 1x70
      - series: httpx_resilience_forced_circuits{job="shop", partition="unused"}
        values: 0x70
      - series: httpx_resilience_refusals_total{job="shop", partition="unused", reason="circuit_open"}
        values: 7x70
      - series: httpx_resilience_circuits{job="shop", partition="forced", state="open"}
        values: 1x70
      - series: httpx_resilience_forced_circuits{job="shop", partition="forced"}
        values: 1x70
      - series: httpx_resilience_refusals_total{job="shop", partition="forced", reason="circuit_open"}
        values: 0+60x70
      - series: httpx_resilience_circuits{job="shop", partition="other", state="open"}
        values: 1x70
      - series: httpx_resilience_forced_circuits{job="shop", partition="other"}
        values: 0x70
      - series: httpx_resilience_refusals_total{job="shop", partition="other", reason="circuit_open"}
        values: 0+60x70
    alert_rule_test:
      - eval_time: 2m
        alertname: UpstreamCircuitOpen
        exp_alerts: []
      - eval_time: 4m
        alertname: UpstreamCircuitOpen
        exp_alerts:
          - exp_labels: {job: shop, partition: down, severity: critical}
            exp_annotations:
              summary: "shop refuses calls to down: its circuit is open."
      - eval_time: 59m
        alertname: UpstreamCircuitForced
        exp_alerts: []
      - eval_time: 61m
        alertname: UpstreamCircuitForced
        exp_alerts:
          - exp_labels: {job: shop, partition: forced, severity: warning}
            exp_annotations:
              summary: "The circuit of forced has been held by hand for an hour."

  - name: failures alert by their share, which neutral attempts do not dilute
    interval: 1m
    input_series:
      - series: httpx_resilience_attempts_total{job="shop", partition="sick", outcome="success"}
        values: 0+80x30
      - series: httpx_resilience_attempts_total{job="shop", partition="sick", outcome="failure"}
        values: 0+20x30
      - series: httpx_resilience_attempts_total{job="shop", partition="sick", outcome="neutral"}
        values: 0+900x30
      - series: httpx_resilience_attempts_total{job="shop", partition="well", outcome="success"}
        values: 0+950x30
      - series: httpx_resilience_attempts_total{job="shop", partition="well", outcome="failure"}
        values: 0+50x30
    alert_rule_test:
      - eval_time: 9m
        alertname: UpstreamFailing
        exp_alerts: []
      - eval_time: 12m
        alertname: UpstreamFailing
        exp_alerts:
          - exp_labels: {job: shop, partition: sick, severity: warning}
            exp_annotations:
              summary: "20% of the attempts at sick fail."

  - name: refusals and fallbacks alert by their share of calls
    interval: 1m
    input_series:
      - series: httpx_resilience_attempts_total{job="shop", partition="full", outcome="success"}
        values: 0+190x30
      - series: httpx_resilience_refusals_total{job="shop", partition="full", reason="bulkhead_full"}
        values: 0+10x30
      - series: httpx_resilience_retries_total{job="shop", partition="full"}
        values: 0+100x30
      - series: httpx_resilience_hedges_total{job="shop", partition="full"}
        values: 0x30
      - series: httpx_resilience_fallbacks_total{job="shop", partition="full"}
        values: 0+10x30
      - series: httpx_resilience_attempts_total{job="shop", partition="roomy", outcome="success"}
        values: 0+999x30
      - series: httpx_resilience_refusals_total{job="shop", partition="roomy", reason="bulkhead_full"}
        values: 0+1x30
      - series: httpx_resilience_retries_total{job="shop", partition="roomy"}
        values: 0x30
      - series: httpx_resilience_hedges_total{job="shop", partition="roomy"}
        values: 0x30
      - series: httpx_resilience_fallbacks_total{job="shop", partition="roomy"}
        values: 0+1x30
    alert_rule_test:
      - eval_time: 9m
        alertname: UpstreamSaturated
        exp_alerts: []
      - eval_time: 12m
        alertname: UpstreamSaturated
        exp_alerts:
          - exp_labels: {job: shop, partition: full, severity: warning}
            exp_annotations:
              summary: "10% of the calls to full get no slot or token in time."
      - eval_time: 14m
        alertname: UpstreamOnFallback
        exp_alerts: []
      - eval_time: 17m
        alertname: UpstreamOnFallback
        exp_alerts:
          - exp_labels: {job: shop, partition: full, severity: warning}
            exp_annotations:
              summary: "A fallback answers 10% of the calls to full."

  - name: a dead letter alerts for an hour, even if it came before the first scrape
    interval: 1m
    input_series:
      - series: httpx_resilience_outbox_letters_total{job="shop", partition="later", outcome="dead"}
        values: 0x4 1x80
      - series: httpx_resilience_outbox_letters_total{job="shop", partition="early", outcome="dead"}
        values: _x5 1x80
      - series: httpx_resilience_outbox_letters_total{job="shop", partition="well", outcome="dead"}
        values: 0x85
      - series: httpx_resilience_outbox_letters_total{job="shop", partition="well", outcome="postponed"}
        values: 0+5x85
    alert_rule_test:
      - eval_time: 3m
        alertname: OutboxDeadLetters
        exp_alerts: []
      - eval_time: 6m
        alertname: OutboxDeadLetters
        exp_alerts:
          - exp_labels: {job: shop, partition: later, severity: critical}
            exp_annotations:
              summary: "An outbox gave up on a request to later."
          - exp_labels: {job: shop, partition: early, severity: critical}
            exp_annotations:
              summary: "An outbox gave up on a request to early."
      - eval_time: 70m
        alertname: OutboxDeadLetters
        exp_alerts: []
