rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a database that stays away, but no slow start
    interval: 1m
    input_series:
      - series: statewatch_unready{namespace="shop", job="sidecars", instance="a", agent="desk", reason="database"}
        values: 0x9 1x10
      - series: statewatch_unready{namespace="shop", job="sidecars", instance="a", agent="desk", reason="lifecycle"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 11m, alertname: StatewatchNotReady, exp_alerts: []}
      - eval_time: 12m
        alertname: StatewatchNotReady
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, reason: database}
            exp_annotations:
              summary: A sidecar of desk cannot do its job (database).
              runbook_url: docs/runbook.md#statewatchnotready
              runs_url: http://127.0.0.1:8480/runs?agent=desk

  - name: entries that stay unsealed
    interval: 1m
    input_series:
      - series: statewatch_unready{namespace="shop", job="sidecars", instance="a", agent="desk", reason="unsealed"}
        values: 0x9 1x10
    alert_rule_test:
      - {eval_time: 11m, alertname: StatewatchUnsealedEntries, exp_alerts: []}
      - eval_time: 12m
        alertname: StatewatchUnsealedEntries
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk}
            exp_annotations:
              summary: Ledger entries of desk are not being sealed.
              runbook_url: docs/runbook.md#statewatchunsealedentries
              runs_url: http://127.0.0.1:8480/runs?agent=desk

  - name: commits that keep failing, but not a single one
    interval: 1m
    input_series:
      - series: statewatch_failed_commits_total{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x5 1x9 3+2x5
    alert_rule_test:
      - {eval_time: 8m, alertname: StatewatchCommitsFailing, exp_alerts: []}
      - eval_time: 18m
        alertname: StatewatchCommitsFailing
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk}
            exp_annotations:
              summary: Commits of desk are failing for a fault of the database or the ledger.
              runbook_url: docs/runbook.md#statewatchcommitsfailing
              runs_url: http://127.0.0.1:8480/runs?agent=desk

  - name: a lost lease
    interval: 1m
    input_series:
      - series: statewatch_lost_leases_total{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x9 1x10
    alert_rule_test:
      - {eval_time: 9m, alertname: StatewatchLeaseLost, exp_alerts: []}
      - eval_time: 11m
        alertname: StatewatchLeaseLost
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: A sidecar of desk lost its lease, and its open runs were abandoned.
              runbook_url: docs/runbook.md#statewatchleaselost
              runs_url: http://127.0.0.1:8480/runs?agent=desk
