rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: the first failure pages at once, and the page ends
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: 0x19 1x30
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="b", agent="desk", workflow="refund", committed="true"}
        values: 0x50
    alert_rule_test:
      - {eval_time: 19m, alertname: StatewatchSilentFailure, exp_alerts: []}
      - eval_time: 20m
        alertname: StatewatchSilentFailure
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine and left the database wrong.
              runbook_url: docs/runbook.md#statewatchsilentfailure
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund
      - {eval_time: 31m, alertname: StatewatchSilentFailure, exp_alerts: []}

  - name: a series that is born at 1 pages
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: _x20 1x30
    alert_rule_test:
      - eval_time: 20m
        alertname: StatewatchSilentFailure
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine and left the database wrong.
              runbook_url: docs/runbook.md#statewatchsilentfailure
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund
      - {eval_time: 31m, alertname: StatewatchSilentFailure, exp_alerts: []}

  - name: a pod that is scraped once and goes away pages
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: _x20 1 stale
    alert_rule_test:
      - eval_time: 25m
        alertname: StatewatchSilentFailure
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine and left the database wrong.
              runbook_url: docs/runbook.md#statewatchsilentfailure
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund

  - name: a restart does not hide a failure that brings the count back to where it was
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: 1x50
      - series: process_start_time_seconds{namespace="shop", job="sidecars", instance="a"}
        values: 0x29 1790x20
    alert_rule_test:
      - {eval_time: 29m, alertname: StatewatchSilentFailure, exp_alerts: []}
      - eval_time: 30m
        alertname: StatewatchSilentFailure
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine and left the database wrong.
              runbook_url: docs/runbook.md#statewatchsilentfailure
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund
      - {eval_time: 41m, alertname: StatewatchSilentFailure, exp_alerts: []}

  - name: a restart alone does not page
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: 3x29 0x20
      - series: process_start_time_seconds{namespace="shop", job="sidecars", instance="a"}
        values: 0x29 1790x20
    alert_rule_test:
      - {eval_time: 32m, alertname: StatewatchSilentFailure, exp_alerts: []}

  - name: a gap in scraping does not page for an old failure
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="true"}
        values: 1x19 _x30 1x10
    alert_rule_test:
      - {eval_time: 52m, alertname: StatewatchSilentFailure, exp_alerts: []}

  - name: a run that was rolled back warns
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="false"}
        values: 0x19 1x10
      - series: statewatch_rehearsals_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail", silent="true"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 20m, alertname: StatewatchSilentFailure, exp_alerts: []}
      - eval_time: 20m
        alertname: StatewatchSilentFailureRolledBack
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine, was wrong and was rolled back.
              runbook_url: docs/runbook.md#statewatchsilentfailurerolledback
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund

  - name: rehearsals are quiet, and do not hide a real run
    interval: 1m
    input_series:
      - series: statewatch_silent_failures_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", committed="false"}
        values: 0x9 4x9 9x9
      - series: statewatch_rehearsals_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail", silent="true"}
        values: 0x9 4x9 8x9
    alert_rule_test:
      - {eval_time: 11m, alertname: StatewatchSilentFailure, exp_alerts: []}
      - {eval_time: 11m, alertname: StatewatchSilentFailureRolledBack, exp_alerts: []}
      - eval_time: 21m
        alertname: StatewatchSilentFailureRolledBack
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: A refund run of desk looked fine, was wrong and was rolled back.
              runbook_url: docs/runbook.md#statewatchsilentfailurerolledback
              runs_url: http://127.0.0.1:8480/runs?silent=1&agent=desk&workflow=refund
