rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a suspect run warns, and the warning ends
    interval: 1m
    input_series:
      - series: statewatch_reviews_total{namespace="shop", instance="a", agent="desk", workflow="refund", verdict="suspect"}
        values: 0x19 1x30
      - series: statewatch_reviews_total{namespace="shop", instance="a", agent="desk", workflow="refund", verdict="ok"}
        values: 0+1x50
    alert_rule_test:
      - {eval_time: 19m, alertname: StatewatchSuspectRun, exp_alerts: []}
      - eval_time: 21m
        alertname: StatewatchSuspectRun
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: A model suspects that a refund run of desk did not do what was asked.
              runbook_url: docs/runbook.md#statewatchsuspectrun
              runs_url: http://127.0.0.1:8480/reviews?review=suspect&agent=desk&workflow=refund
      - {eval_time: 27m, alertname: StatewatchSuspectRun, exp_alerts: []}

  - name: reviews that mostly fail warn, and a few failures do not
    interval: 1m
    input_series:
      - series: statewatch_reviews_total{namespace="shop", instance="a", agent="desk", workflow="refund", verdict="error"}
        values: 0+1x60
      - series: statewatch_reviews_total{namespace="shop", instance="a", agent="desk", workflow="refund", verdict="ok"}
        values: 0+9x30 270x30
    alert_rule_test:
      - {eval_time: 30m, alertname: StatewatchReviewsFailing, exp_alerts: []}
      - eval_time: 55m
        alertname: StatewatchReviewsFailing
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: Most reviews of desk get no usable answer.
              runbook_url: docs/runbook.md#statewatchreviewsfailing
              runs_url: http://127.0.0.1:8480/reviews?review=error&agent=desk
