# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: single events fire, whether the series is old or new, and then clear
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x50}
      - {series: 'pgguard_transactions_total{outcome="unknown",user="old"}', values: 0x20 1x30}
      - {series: 'pgguard_transactions_total{outcome="unknown",user="new"}', values: _x21 1x30}
      - {series: 'pgguard_transactions_total{outcome="committed",user="old"}', values: 0+9x50}
      - {series: 'pgguard_recoveries_total{result="failed",user="old"}', values: 0x20 1x30}
      - {series: 'pgguard_recoveries_total{result="failed",user="new"}', values: _x21 1x30}
      - {series: 'pgguard_recoveries_total{result="rolled_back",user="old"}', values: 0+9x50}
      - {series: 'pgguard_refusals_total{rule="budget_exhausted",mode="enforce",user="old"}', values: 0x20 1x30}
      - {series: 'pgguard_refusals_total{rule="budget_exhausted",mode="enforce",user="new"}', values: _x21 1x30}
      - {series: 'pgguard_refusals_total{rule="budget_exhausted",mode="observe",user="old"}', values: 0+9x50}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - expr: count by (alertname, user) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="PgguardUnknownOutcome",user="old"}', value: 1}
          - {labels: '{alertname="PgguardUnknownOutcome",user="new"}', value: 1}
          - {labels: '{alertname="PgguardRecoveryFailed",user="old"}', value: 1}
          - {labels: '{alertname="PgguardRecoveryFailed",user="new"}', value: 1}
          - {labels: '{alertname="PgguardBudgetExhausted",user="old"}', value: 1}
          - {labels: '{alertname="PgguardBudgetExhausted",user="new"}', value: 1}
      - {expr: ALERTS, eval_time: 35m, exp_samples: []}

  - name: a surge is summed over rules and replicas, and neither a trickle nor an outage is one
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x50}
      - {series: 'pgguard_refusals_total{rule="not_allowed",mode="enforce",user="loud",instance="a"}', values: 0+4x20}
      - {series: 'pgguard_refusals_total{rule="missing_where",mode="enforce",user="loud",instance="b"}', values: 0+4x20}
      - {series: 'pgguard_refusals_total{rule="not_allowed",mode="enforce",user="quiet",instance="a"}', values: 0+4x20}
      - {series: 'pgguard_refusals_total{rule="upstream_lost",mode="enforce",user="idle",instance="a"}', values: 0+40x20}
    promql_expr_test:
      - expr: count by (alertname, user) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PgguardRefusalSurge",user="loud"}', value: 1}

  - name: an old transaction names its agent
    interval: 1m
    input_series:
      - {series: 'pgguard_session_transaction_age_seconds{instance="a",session="s"}', values: 0+60x10}
      - {series: 'pgguard_session_info{instance="a",session="s",profile="agents",user="bot",database="app",application_name="etl"}', values: 1x10}
    alert_rule_test:
      - {alertname: PgguardOldTransaction, eval_time: 5m, exp_alerts: []}
      - alertname: PgguardOldTransaction
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s, profile: agents, user: bot, database: app, application_name: etl}
            exp_annotations:
              summary: bot on app has had a transaction open for over five minutes.
              runbook: docs/runbook.md#pgguardoldtransaction

  - name: faults of a replica fire for that replica
    interval: 1m
    input_series:
      - {series: 'pgguard_upstream_reachable{instance="a"}', values: 1x4 0x10}
      - {series: 'pgguard_upstream_usable{instance="a",upstream="db"}', values: 1x4 0x10}
      - {series: 'pgguard_upstream_reachable{instance="b"}', values: 1x15}
      - {series: 'pgguard_upstream_usable{instance="b",upstream="db"}', values: 1x4 0x10}
      - {series: 'pgguard_last_reload_successful{instance="a"}', values: 1x4 0x10}
      - {series: 'pgguard_audit_write_errors_total{instance="a"}', values: 0x4 1+4x10}
      - {series: 'pgguard_audit_lines_dropped_total{instance="b"}', values: 0x4 7x10}
      - {series: 'pgguard_connections_rejected_total{instance="a",reason="too_many_sessions"}', values: 0x4 1+1x10}
      - {series: 'pgguard_connections_rejected_total{instance="b",reason="authentication_failed"}', values: 0+1x15}
      - {series: 'up{job="pgguard",instance="a"}', values: 1x15}
      - {series: 'up{job="pgguard",instance="c"}', values: 1x4 0x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="PgguardUpstreamUnreachable",instance="a"}', value: 1}
          - {labels: '{alertname="PgguardWrongServerRole",instance="b"}', value: 1}
          - {labels: '{alertname="PgguardReloadFailed",instance="a"}', value: 1}
          - {labels: '{alertname="PgguardAuditLogFailing",instance="a"}', value: 1}
          - {labels: '{alertname="PgguardAuditLogFailing",instance="b"}', value: 1}
          - {labels: '{alertname="PgguardSessionLimit",instance="a"}', value: 1}
          - {labels: '{alertname="PgguardDown",instance="c"}', value: 1}

  - name: a request left waiting fires once for all replicas, and clears when it is decided
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x50}
      - {series: 'pgguard_approvals_oldest_waiting_seconds{instance="a",database="app"}', values: 0+60x35 0x15}
      - {series: 'pgguard_approvals_oldest_waiting_seconds{instance="b",database="app"}', values: 0+60x35 0x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
      - expr: count by (alertname, database) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="PgguardApprovalWaiting",database="app"}', value: 1}
      - {expr: ALERTS, eval_time: 37m, exp_samples: []}

  - name: requests that nobody may hear of
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x30}
      - {series: 'pgguard_webhook_failures_total{instance="a"}', values: 0x15 1x15}
      - {series: 'pgguard_approvals_readable{instance="b",database="app"}', values: 1x5 0x25}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 12m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PgguardApprovalsUnheard",instance="a"}', value: 1}
          - {labels: '{alertname="PgguardApprovalsUnheard",instance="b"}', value: 1}

  - name: approved work that is not applied
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x30}
      - {series: 'pgguard_apply_failures_total{instance="a"}', values: 0x15 1x15}
      - {series: 'pgguard_apply_login_up{instance="b",user="bot"}', values: 1x5 0x25}
      - {series: 'pgguard_passfile_usable{instance="c"}', values: 1x5 0x25}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 12m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PgguardApprovedWorkNotApplied"}', value: 3}

  - name: a table that stays unwatched, or that an agent writes to
    interval: 1m
    input_series:
      - {series: 'up{job="pgguard"}', values: 1x30}
      - {series: 'pgguard_unwatched_tables{database="app"}', values: 0x5 2x25}
      - {series: 'pgguard_unwatched_tables{database="deployed"}', values: 0x5 2x3 0x21}
      - {series: 'pgguard_unwatched_writes_total{database="shop"}', values: 0x15 1x15}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 12m, exp_samples: []}
      - expr: count by (alertname, database) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PgguardUnwatchedTables",database="app"}', value: 1}
          - {labels: '{alertname="PgguardUnwatchedTables",database="shop"}', value: 1}

  - name: having no replica at all is being down
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="PgguardDown"}', value: 1}
