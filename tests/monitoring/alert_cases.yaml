# For `promtool test rules`. Each alert fires for the job `ill`, and not for the job `well`.
rule_files: [../../monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tensorsmith_request_seconds_bucket{job="ill", route="infer", le="0.1"}', values: 0+98x90}
      - {series: 'tensorsmith_request_seconds_bucket{job="ill", route="infer", le="0.25"}', values: 0+100x90}
      - {series: 'tensorsmith_request_seconds_bucket{job="ill", route="infer", le="+Inf"}', values: 0+100x90}
      - {series: 'tensorsmith_request_seconds_bucket{job="well", route="infer", le="0.1"}', values: 0+995x90}
      - {series: 'tensorsmith_request_seconds_bucket{job="well", route="infer", le="0.25"}', values: 0+1000x90}
      - {series: 'tensorsmith_request_seconds_bucket{job="well", route="infer", le="+Inf"}', values: 0+1000x90}

      - {series: 'tensorsmith_requests_total{job="ill", route="infer", status="200"}', values: 0+96x90}
      - {series: 'tensorsmith_requests_total{job="ill", route="infer", status="500"}', values: 0+2x90}
      - {series: 'tensorsmith_requests_total{job="ill", route="infer", status="503"}', values: 0+2x90}
      - {series: 'tensorsmith_requests_total{job="ill", route="health", status="200"}', values: 0+900x90}
      - {series: 'tensorsmith_shed_total{job="ill", reason="overload"}', values: 0+2x90}
      - {series: 'tensorsmith_requests_total{job="well", route="infer", status="200"}', values: 0+90x90}
      - {series: 'tensorsmith_requests_total{job="well", route="infer", status="400"}', values: 0+5x90}
      - {series: 'tensorsmith_requests_total{job="well", route="infer", status="503"}', values: 0+5x90}
      - {series: 'tensorsmith_shed_total{job="well", reason="draining"}', values: 0+5x90}

      - {series: 'tensorsmith_rows_total{job="ill", version="1"}', values: 0+100x90}
      - {series: 'tensorsmith_adapter_rows_total{job="ill", version="1", adapter="a", head="true"}', values: 0x90}
      # A head that runs on one of two targets, an adapter that is no head, and a canary without traffic.
      - {series: 'tensorsmith_rows_total{job="well", version="1"}', values: 0+100x90}
      - {series: 'tensorsmith_adapter_rows_total{job="well", version="1", target="cpu", adapter="a", head="true"}', values: 0+1x90}
      - {series: 'tensorsmith_adapter_rows_total{job="well", version="1", target="onnx", adapter="a", head="true"}', values: 0x90}
      - {series: 'tensorsmith_adapter_rows_total{job="well", version="1", adapter="b", head="false"}', values: 0x90}
      - {series: 'tensorsmith_rows_total{job="well", version="2"}', values: 0x90}
      - {series: 'tensorsmith_adapter_rows_total{job="well", version="2", adapter="a", head="true"}', values: 0x90}

      - {series: 'tensorsmith_feature_age_seconds_bucket{job="ill", le="86400.0"}', values: 0+85x90}
      - {series: 'tensorsmith_feature_age_seconds_bucket{job="ill", le="259200.0"}', values: 0+85x90}
      - {series: 'tensorsmith_feature_age_seconds_bucket{job="ill", le="+Inf"}', values: 0+100x90}
      - {series: 'tensorsmith_feature_age_seconds_bucket{job="well", le="86400.0"}', values: 0+95x90}
      - {series: 'tensorsmith_feature_age_seconds_bucket{job="well", le="259200.0"}', values: 0+95x90}
      - {series: 'tensorsmith_feature_age_seconds_bucket{job="well", le="+Inf"}', values: 0+100x90}

      - {series: 'tensorsmith_cache_lookups_total{job="ill", level="features", outcome="hit"}', values: 0+98x90}
      - {series: 'tensorsmith_cache_lookups_total{job="ill", level="features", outcome="invalid"}', values: 0+2x90}
      - {series: 'tensorsmith_cache_lookups_total{job="well", level="features", outcome="miss"}', values: 0+99x90}
      - {series: 'tensorsmith_cache_lookups_total{job="well", level="features", outcome="invalid"}', values: 0x90}

      - {series: 'tensorsmith_breaker_open{job="ill", instance="1", kind="store"}', values: 1x90}
      - {series: 'tensorsmith_breaker_open{job="ill", instance="2", kind="store"}', values: 0x90}
      - {series: 'tensorsmith_breaker_open{job="well", kind="store"}', values: 1x10 0x80}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TensorsmithSlow", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithShedding", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithFailing", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithHeadIdle", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithFeaturesStale", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithFeaturesInvalid", job="ill"}', value: 1}
          - {labels: '{alertname="TensorsmithBreakerOpen", job="ill"}', value: 1}
