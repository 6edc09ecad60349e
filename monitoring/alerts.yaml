# Prometheus alert rules for `tensorsmith serve`. docs/monitoring.md says how to set the thresholds.
groups:
  - name: tensorsmith
    rules:
      - alert: TensorsmithSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, version, le) (rate(tensorsmith_request_seconds_bucket{route="infer"}[5m]))
          ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Artifact {{ $labels.version }} has a p99 of {{ $value | humanizeDuration }}
          description: If requests are waiting, add servers. If only a canary is slow, lower its percent.

      - alert: TensorsmithShedding
        expr: |
          sum by (job, reason) (rate(tensorsmith_shed_total{reason!="draining"}[5m]))
            / on (job) group_left ()
          sum by (job) (rate(tensorsmith_requests_total{route!~"health|metrics"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests get 503, for the reason {{ $labels.reason }}'
          description: For overload, deadline and memory, add servers. For breaker and store, read the log.

      - alert: TensorsmithFailing
        expr: |
          sum by (job) (rate(tensorsmith_requests_total{status=~"500|504"}[5m]))
            /
          sum by (job) (rate(tensorsmith_requests_total{route!~"health|metrics"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests fail or pass their deadline while running'
          description: The log has a line for each 500.

      - alert: TensorsmithHeadIdle
        expr: |
          sum by (job, version, adapter) (increase(tensorsmith_adapter_rows_total{head="true"}[1h])) == 0
            and on (job, version)
          sum by (job, version) (increase(tensorsmith_rows_total[1h])) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Head {{ $labels.adapter }} of artifact {{ $labels.version }} has run no row for an hour
          description: The router never chooses it. Check the router's inputs, or set exploration.min_share.

      - alert: TensorsmithFeaturesStale
        expr: |
          histogram_quantile(0.9, sum by (job, le) (rate(tensorsmith_feature_age_seconds_bucket[15m]))) > 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the features in use are more than a day old
          description: Check the job that writes them.

      - alert: TensorsmithFeaturesInvalid
        expr: |
          sum by (job) (rate(tensorsmith_cache_lookups_total{level="features", outcome="invalid"}[5m]))
            /
          sum by (job) (rate(tensorsmith_cache_lookups_total{level="features"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of feature lookups find a record that does not fit the model'
          description: Send one such record to the features route, whose reply names the fault.

      - alert: TensorsmithBreakerOpen
        expr: max by (job, kind, version, adapter) (tensorsmith_breaker_open) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The breaker of the {{ $labels.kind }} is open
          description: The labels name it, and the log has the failures that opened it.
