# Prometheus alerting rules. The thresholds are starting points: set them to your own objectives.
groups:
  - name: wingbeat
    rules:
      - alert: WingbeatNoReplica
        expr: absent(wingbeat_model_info > 0)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No Triton replica has a model loaded.

      - alert: WingbeatRequestsFail
        expr: |
          sum(rate(wingbeat_proxy_responses_total{status=~"5..", route!~"/health.*"}[5m]))
            / sum(rate(wingbeat_proxy_responses_total{route!~"/health.*"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests end in a server error. The proxy's log has each cause.

      - alert: WingbeatSuggestionsAreSlow
        expr: |
          histogram_quantile(0.95, sum by (model, le) (
            rate(wingbeat_proxy_time_to_first_token_seconds_bucket{editor="true"}[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}: over 5% of keystrokes wait more than 500 ms for a token."

      - alert: WingbeatQueueIsLong
        expr: avg by (model) (avg_over_time(wingbeat_requests_queued[5m])) > 4
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}: requests are queueing, so it needs more replicas."

      - alert: WingbeatCacheIsTooSmall
        expr: sum by (model) (rate(wingbeat_preemptions_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}: running requests are preempted, so raise kv-cache-size."

      - alert: WingbeatReplicasHaveDifferentWeights
        expr: count by (model) (count by (model, fingerprint) (wingbeat_model_info > 0)) > 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }}: replicas serve different weights, so a rollout may be stuck."
