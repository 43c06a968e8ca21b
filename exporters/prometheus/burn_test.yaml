rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: one failure in five burns fast, until it stops
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="pass"}
        values: 0+8x90
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0+2x60 120x29
    alert_rule_test:
      - eval_time: 60m
        alertname: StatewatchCorrectnessFastBurn
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: 20% of refund runs of desk failed in the last hour.
              runbook_url: docs/runbook.md#statewatchcorrectnessfastburn
              runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent=desk&workflow=refund
      - {eval_time: 70m, alertname: StatewatchCorrectnessFastBurn, exp_alerts: []}

  - name: one failure in ten burns slowly
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="pass"}
        values: 0+9x60
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0+1x60
    alert_rule_test:
      - {eval_time: 60m, alertname: StatewatchCorrectnessFastBurn, exp_alerts: []}
      - eval_time: 60m
        alertname: StatewatchCorrectnessSlowBurn
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: 10% of refund runs of desk failed in the last six hours.
              runbook_url: docs/runbook.md#statewatchcorrectnessslowburn
              runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent=desk&workflow=refund

  - name: one failure in a hundred is within the objective
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="pass"}
        values: 0+99x60
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0+1x60
    alert_rule_test:
      - {eval_time: 60m, alertname: StatewatchCorrectnessFastBurn, exp_alerts: []}
      - {eval_time: 60m, alertname: StatewatchCorrectnessSlowBurn, exp_alerts: []}

  - name: a single failure of a quiet workflow is no burn
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0x9 1x50
    alert_rule_test:
      - {eval_time: 13m, alertname: StatewatchCorrectnessFastBurn, exp_alerts: []}
      - {eval_time: 35m, alertname: StatewatchCorrectnessSlowBurn, exp_alerts: []}

  - name: failures on new pods and models count from their first
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail", model="new"}
        values: _x10 1x10
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="b", agent="desk", workflow="refund", verdict="fail", model="new"}
        values: _x10 1x10
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="c", agent="desk", workflow="refund", verdict="fail", model="new"}
        values: _x10 1x10
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="d", agent="desk", workflow="refund", verdict="fail", model="new"}
        values: _x10 1x10
    alert_rule_test:
      - eval_time: 14m
        alertname: StatewatchCorrectnessFastBurn
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: 100% of refund runs of desk failed in the last hour.
              runbook_url: docs/runbook.md#statewatchcorrectnessfastburn
              runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent=desk&workflow=refund

  - name: unchecked runs do not dilute failures
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="pass"}
        values: 0+8x30
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0+2x30
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="unchecked"}
        values: 0+500x30
    alert_rule_test:
      - eval_time: 30m
        alertname: StatewatchCorrectnessFastBurn
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, agent: desk, workflow: refund}
            exp_annotations:
              summary: 20% of refund runs of desk failed in the last hour.
              runbook_url: docs/runbook.md#statewatchcorrectnessfastburn
              runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent=desk&workflow=refund

  - name: rehearsals spend no budget
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="pass"}
        values: 0+5x60
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail"}
        values: 0+5x60
      - series: statewatch_rehearsals_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail", silent="true"}
        values: 0+3x60
      - series: statewatch_rehearsals_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="fail", silent="false"}
        values: 0+2x60
    alert_rule_test:
      - {eval_time: 60m, alertname: StatewatchCorrectnessFastBurn, exp_alerts: []}
      - {eval_time: 60m, alertname: StatewatchCorrectnessSlowBurn, exp_alerts: []}
