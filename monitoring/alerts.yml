# Prometheus alert rules. The thresholds are starting points.
groups:
  - name: tower-outbound
    rules:
      - alert: OutboundCallsFailing
        expr: |
          sum by (job, server_address) (rate(http_client_request_duration_seconds_count{error_type!="", error_type!~"4..|queue_full|queue_timeout|shed|breaker_open|rate_limited|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|ALREADY_EXISTS|PERMISSION_DENIED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION|ABORTED|OUT_OF_RANGE|UNIMPLEMENTED|UNAUTHENTICATED"}[5m]))
            / sum by (job, server_address) (rate(http_client_request_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.server_address }} fail"
          description: Split the rate by error_type, and the expiries by phase, to see where.

      - alert: OutboundCallsRejected
        expr: sum by (job, server_address) (rate(http_client_request_duration_seconds_count{error_type=~"queue_full|queue_timeout|shed"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls to {{ $labels.server_address }} are turned away by the client's own limit
          description: The upstream never sees them. Raise the limit only if it is healthy and can take more.

      - alert: OutboundCallsThrottled
        expr: |
          sum by (job, server_address) (rate(http_client_request_duration_seconds_count{error_type=~"429|RESOURCE_EXHAUSTED"}[5m]))
            / sum by (job, server_address) (rate(http_client_request_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server_address }} refuses calls for being too many"
          description: Set a rate for the route that is within its quota.

      - alert: OutboundRateExceeded
        expr: sum by (job, server_address) (rate(http_client_request_duration_seconds_count{error_type="rate_limited"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls to {{ $labels.server_address }} are turned away by the client's own rate
          description: Make fewer calls, or raise the rate if the quota allows.

      - alert: OutboundBreakerOpen
        expr: sum by (job, server_address) (rate(http_client_request_duration_seconds_count{error_type="breaker_open"}[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The breaker for {{ $labels.server_address }} is open
          description: It closes by itself once the upstream answers a trial call.

      - alert: OutboundReplicaBad
        expr: max by (job, server_address) (sum without (state) (http_client_replicas{state=~"ejected|trial|unreachable"})) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A replica of {{ $labels.server_address }} is left out
          description: The client's snapshot and findings give its address.

      - alert: OutboundQueueSlow
        expr: histogram_quantile(0.9, sum by (job, server_address, le) (rate(http_client_request_time_in_queue_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Calls to {{ $labels.server_address }} wait {{ $value | humanizeDuration }} for a slot
          description: Look for unread responses, slow calls that need a lane, or a limit that is too small.

      - alert: OutboundRetryBudgetExhausted
        expr: sum by (job, server_address) (rate(http_client_refused_retries_total{reason="budget_exhausted"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Retries to {{ $labels.server_address }} have used up their budget
          description: The upstream is failing. A larger budget would only add to its load.

      - alert: OutboundDialsFailing
        expr: |
          sum by (job, server_address) (rate(http_client_dials_total{outcome="error"}[5m]))
            / sum by (job, server_address) (rate(http_client_dials_total[5m])) > 0.2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of dials to {{ $labels.server_address }} fail"
          description: Check DNS, the network path and the certificate.

      - alert: OutboundConnectionsNotReused
        expr: |
          sum by (job, server_address) (rate(http_client_dials_total{outcome="ok"}[10m]))
            > 0.5 * (sum by (job, server_address) (rate(http_client_request_duration_seconds_count[10m])) > 1)
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Most calls to {{ $labels.server_address }} open a connection of their own
          description: The reason label of http_client_connection_duration_seconds says why they close.

      - alert: OutboundDnsSlow
        expr: histogram_quantile(0.5, sum by (job, dns_question_name, le) (rate(dns_lookup_duration_seconds_bucket[10m]))) > 0.1
        for: 10m
        labels: { severity: info }
        annotations:
          summary: Looking up {{ $labels.dns_question_name }} takes {{ $value | humanizeDuration }}
          description: Use a caching resolver, and check the search domains.
