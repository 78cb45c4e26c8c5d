# A login's counters appear with its first session, and may already be above 0 at their first
# scrape. increase() cannot see that, so the alerts on single events also look for new series.
groups:
  - name: pgguard
    rules:
      - alert: PgguardUnknownOutcome
        expr: |
          increase(pgguard_transactions_total{outcome="unknown"}[10m]) > 0
          or (
            pgguard_transactions_total{outcome="unknown"} > 0
            unless last_over_time(pgguard_transactions_total[1h] offset 10m)
          )
        labels:
          severity: critical
        annotations:
          summary: Work by {{ $labels.user }} on {{ $labels.database }} may or may not have committed.
          runbook: docs/runbook.md#pgguardunknownoutcome

      - alert: PgguardRecoveryFailed
        expr: |
          increase(pgguard_recoveries_total{result="failed"}[10m]) > 0
          or (
            pgguard_recoveries_total{result="failed"} > 0
            unless last_over_time(pgguard_recoveries_total[1h] offset 10m)
          )
        labels:
          severity: critical
        annotations:
          summary: pgguard could not roll back a transaction of {{ $labels.user }} on {{ $labels.database }}.
          runbook: docs/runbook.md#pgguardrecoveryfailed

      - alert: PgguardRefusalSurge
        expr: |
          sum by (profile, user, database) (increase(pgguard_refusals_total{
            mode="enforce", rule!~"upstream_lost|outcome_unknown|recovery_failed"
          }[5m])) > 30
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.user }} on {{ $labels.database }} was refused over 30 times in five minutes."
          runbook: docs/runbook.md#pgguardrefusalsurge

      - alert: PgguardBudgetExhausted
        expr: |
          increase(pgguard_refusals_total{rule="budget_exhausted", mode="enforce"}[10m]) > 0
          or (
            pgguard_refusals_total{rule="budget_exhausted", mode="enforce"} > 0
            unless last_over_time(pgguard_refusals_total{rule="budget_exhausted"}[1h] offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: An agent of {{ $labels.user }} on {{ $labels.database }} has used up its retry budget.
          runbook: docs/runbook.md#pgguardbudgetexhausted

      - alert: PgguardOldTransaction
        expr: |
          (pgguard_session_transaction_age_seconds > 300)
          * on (instance, session) group_left (profile, user, database, application_name)
          pgguard_session_info
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.user }} on {{ $labels.database }} has had a transaction open for over five minutes."
          runbook: docs/runbook.md#pgguardoldtransaction

      - alert: PgguardUpstreamUnreachable
        expr: pgguard_upstream_reachable == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach Postgres."
          runbook: docs/runbook.md#pgguardupstreamunreachable

      - alert: PgguardWrongServerRole
        expr: pgguard_upstream_usable == 0 and on (instance) pgguard_upstream_reachable == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} finds no server of the right role at {{ $labels.upstream }}."
          runbook: docs/runbook.md#pgguardwrongserverrole

      - alert: PgguardReloadFailed
        expr: pgguard_last_reload_successful == 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload, and is running on its previous files."
          runbook: docs/runbook.md#pgguardreloadfailed

      - alert: PgguardAuditLogFailing
        expr: |
          increase(pgguard_audit_write_errors_total[10m]) > 0
          or increase(pgguard_audit_lines_dropped_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit log."
          runbook: docs/runbook.md#pgguardauditlogfailing

      - alert: PgguardApprovalWaiting
        expr: max by (database) (pgguard_approvals_oldest_waiting_seconds) > 1800
        labels:
          severity: warning
        annotations:
          summary: A request on {{ $labels.database }} has waited for a decision for over 30 minutes.
          runbook: docs/runbook.md#pgguardapprovalwaiting

      - alert: PgguardApprovalsUnheard
        expr: >-
          increase(pgguard_webhook_failures_total[30m]) > 0
          or max_over_time(pgguard_approvals_readable[10m]) == 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot announce requests for approval, or count them."
          runbook: docs/runbook.md#pgguardapprovalsunheard

      - alert: PgguardApprovedWorkNotApplied
        expr: >-
          increase(pgguard_apply_failures_total[30m]) > 0
          or max_over_time(pgguard_apply_login_up[10m]) == 0
          or max_over_time(pgguard_passfile_usable[10m]) == 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has failed to apply approved work, or cannot log in to."
          runbook: docs/runbook.md#pgguardapprovedworknotapplied

      - alert: PgguardUnwatchedTables
        expr: >-
          max by (database) (min_over_time(pgguard_unwatched_tables[10m])) > 0
          or sum by (database) (increase(pgguard_unwatched_writes_total[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.database }} has tables whose changes the journal does not record."
          runbook: docs/runbook.md#pgguardunwatchedtables

      - alert: PgguardSessionLimit
        expr: increase(pgguard_connections_rejected_total{reason="too_many_sessions"}[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is turning clients away at its session limit."
          runbook: docs/runbook.md#pgguardsessionlimit

      - alert: PgguardDown
        expr: up{job="pgguard"} == 0 or absent(up{job="pgguard"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape pgguard.
          runbook: docs/runbook.md#pgguarddown
