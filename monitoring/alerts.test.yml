# For `promtool test rules`. Each incident fires its own alert and no other.
rule_files: [alerts.yml]
tests:
  - name: "a healthy client whose callers make mistakes"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="404"}', values: "0+300x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="NOT_FOUND"}', values: "0+300x40" }
      - { series: 'http_client_dials_total{job="app",server_address="api.test",outcome="ok"}', values: "0+1x40" }
      - { series: 'http_client_replicas{job="app",server_address="api.test",state="healthy"}', values: "3x40" }
      - { series: 'http_client_replicas{job="app",server_address="api.test",state="fallback"}', values: "3x40" }
      - { series: 'http_client_replicas{job="app",server_address="api.test",state="ejected"}', values: "0x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="0.05"}', values: "0+600x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="1"}', values: "0+600x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="+Inf"}', values: "0+600x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="0.05"}', values: "0+600x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="1"}', values: "0+600x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="+Inf"}', values: "0+600x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []
  - name: "503"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="503"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundCallsFailing"}', value: 1 }]
  - name: "a gRPC failure"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="UNAVAILABLE"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundCallsFailing"}', value: 1 }]
  - name: "shedding"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="shed"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundCallsRejected"}', value: 1 }]
  - name: "429"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="429"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundCallsThrottled"}', value: 1 }]
  - name: "our own rate"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="rate_limited"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundRateExceeded"}', value: 1 }]
  - name: "an open breaker"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test",error_type="breaker_open"}', values: "0+300x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundBreakerOpen"}', value: 1 }]
  - name: "an ejected replica"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_replicas{job="app",server_address="api.test",state="ejected"}', values: "1x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundReplicaBad"}', value: 1 }]
  - name: "a slow queue"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="0.05"}', values: "0+0x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="1"}', values: "0+600x40" }
      - { series: 'http_client_request_time_in_queue_seconds_bucket{job="app",server_address="api.test",le="+Inf"}', values: "0+600x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundQueueSlow"}', value: 1 }]
  - name: "an empty budget"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_refused_retries_total{job="app",server_address="api.test",reason="budget_exhausted"}', values: "0+5x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundRetryBudgetExhausted"}', value: 1 }]
  - name: "failing dials"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_dials_total{job="app",server_address="api.test",outcome="error"}', values: "0+5x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundDialsFailing"}', value: 1 }]
  - name: "a dial for each call"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'http_client_dials_total{job="app",server_address="api.test",outcome="ok"}', values: "0+600x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundConnectionsNotReused"}', value: 1 }]
  - name: "slow lookups"
    interval: 1m
    input_series:
      - { series: 'http_client_request_duration_seconds_count{job="app",server_address="api.test"}', values: "0+600x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="0.05"}', values: "0+0x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="1"}', values: "0+600x40" }
      - { series: 'dns_lookup_duration_seconds_bucket{job="app",dns_question_name="api.test",le="+Inf"}', values: "0+600x40" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="OutboundDnsSlow"}', value: 1 }]
