rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: a surge of blocks
    interval: 1m
    input_series:
      - series: statewatch_blocks_total{namespace="shop", job="sidecars", instance="a", agent="desk", policy="refunds", rule="within-total", decision="blocked"}
        values: 0x60 4+4x10
    alert_rule_test:
      - {eval_time: 62m, alertname: StatewatchBlocksSurge, exp_alerts: []}
      - eval_time: 66m
        alertname: StatewatchBlocksSurge
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, policy: refunds, rule: within-total, decision: blocked}
            exp_annotations:
              summary: Rule refunds/within-total refused desk 20 times in five minutes.
              runbook_url: docs/runbook.md#statewatchblockssurge
              runs_url: http://127.0.0.1:8480/blocked?decision=blocked&agent=desk&rule=within-total

  - name: a steady rate of blocks, or a surge that only observes, is no surge
    interval: 1m
    input_series:
      - series: statewatch_blocks_total{namespace="shop", job="sidecars", instance="a", agent="desk", policy="refunds", rule="within-total", decision="blocked"}
        values: 0+4x90
      - series: statewatch_blocks_total{namespace="shop", job="sidecars", instance="a", agent="desk", policy="refunds", rule="within-total", decision="would_block"}
        values: 0x80 50+50x10
    alert_rule_test:
      - {eval_time: 90m, alertname: StatewatchBlocksSurge, exp_alerts: []}

  - name: a call that the queue refused
    interval: 1m
    input_series:
      - series: statewatch_queue_refusals_total{namespace="shop", job="sidecars", instance="a", agent="desk", queue="tools"}
        values: 0x10 1x30
    alert_rule_test:
      - {eval_time: 10m, alertname: StatewatchCallsQueued, exp_alerts: []}
      - eval_time: 11m
        alertname: StatewatchCallsQueued
        exp_alerts: &queued
          - exp_labels: {namespace: shop, severity: warning, agent: desk, queue: tools}
            exp_annotations:
              summary: Calls of desk wait long for their turn, or are refused, in the queue tools.
              runbook_url: docs/runbook.md#statewatchcallsqueued
              runs_url: http://127.0.0.1:8480/runs?agent=desk
      - {eval_time: 30m, alertname: StatewatchCallsQueued, exp_alerts: []}

  - name: long waits count once the queue has not been empty for five minutes
    interval: 1m
    input_series:
      - series: statewatch_queued_calls{namespace="shop", job="sidecars", instance="a", agent="desk", queue="tools"}
        values: 0x10 30x30
      - series: statewatch_queue_wait_seconds_bucket{namespace="shop", job="sidecars", instance="a", agent="desk", queue="tools", le="5.0"}
        values: 0+60x10 600x9 660+60x20
      - series: statewatch_queue_wait_seconds_bucket{namespace="shop", job="sidecars", instance="a", agent="desk", queue="tools", le="30.0"}
        values: 0+60x41
      - series: statewatch_queue_wait_seconds_bucket{namespace="shop", job="sidecars", instance="a", agent="desk", queue="tools", le="+Inf"}
        values: 0+60x41
    alert_rule_test:
      - {eval_time: 13m, alertname: StatewatchCallsQueued, exp_alerts: []}
      - {eval_time: 17m, alertname: StatewatchCallsQueued, exp_alerts: *queued}
      - {eval_time: 30m, alertname: StatewatchCallsQueued, exp_alerts: []}

  - name: a run that could not be judged
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="error", model="new"}
        values: _x10 1x30
    alert_rule_test:
      - {eval_time: 9m, alertname: StatewatchUnjudged, exp_alerts: []}
      - eval_time: 10m
        alertname: StatewatchUnjudged
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: Runs or commits of desk in refund could not be judged.
              runbook_url: docs/runbook.md#statewatchunjudged
              runs_url: http://127.0.0.1:8480/runs?agent=desk&workflow=refund
      - {eval_time: 30m, alertname: StatewatchUnjudged, exp_alerts: []}

  - name: a commit that could not be judged
    interval: 1m
    input_series:
      - series: statewatch_commits_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", decision="error"}
        values: 0x9 1x5
    alert_rule_test:
      - eval_time: 10m
        alertname: StatewatchUnjudged
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: Runs or commits of desk in refund could not be judged.
              runbook_url: docs/runbook.md#statewatchunjudged
              runs_url: http://127.0.0.1:8480/runs?agent=desk&workflow=refund

  - name: an unchecked run, but not an unchecked rehearsal
    interval: 1m
    input_series:
      - series: statewatch_runs_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="unchecked"}
        values: 0x9 1x9 2x9
      - series: statewatch_rehearsals_total{namespace="shop", job="sidecars", instance="a", agent="desk", workflow="refund", verdict="unchecked", silent="false"}
        values: 0x9 1x19
    alert_rule_test:
      - {eval_time: 12m, alertname: StatewatchUnchecked, exp_alerts: []}
      - eval_time: 20m
        alertname: StatewatchUnchecked
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk, workflow: refund}
            exp_annotations:
              summary: No policy applied to refund runs of desk.
              runbook_url: docs/runbook.md#statewatchunchecked
              runs_url: http://127.0.0.1:8480/runs?verdict=unchecked&agent=desk&workflow=refund

  - name: a warning, also one from before the first scrape
    interval: 1m
    input_series:
      - series: statewatch_warnings_total{namespace="shop", job="sidecars", instance="a", agent="desk", server="sql", kind="gate_unused"}
        values: 1x29 2x30
      - series: statewatch_warnings_total{namespace="shop", job="sidecars", instance="a", agent="desk", server="crm", kind="unprobed_tool"}
        values: 0x60
    alert_rule_test:
      - eval_time: 1m
        alertname: StatewatchEffectsUnseen
        exp_alerts: &unseen
          - exp_labels: {namespace: shop, severity: warning, agent: desk, server: sql, kind: gate_unused}
            exp_annotations:
              summary: The tool server sql of desk may change what statewatch does not see (gate_unused).
              runbook_url: docs/runbook.md#statewatcheffectsunseen
              runs_url: http://127.0.0.1:8480/runs?agent=desk
      - {eval_time: 25m, alertname: StatewatchEffectsUnseen, exp_alerts: []}
      - {eval_time: 31m, alertname: StatewatchEffectsUnseen, exp_alerts: *unseen}
      - {eval_time: 50m, alertname: StatewatchEffectsUnseen, exp_alerts: []}

  - name: lag behind the WAL alerts once it lasts
    interval: 1m
    input_series:
      - series: statewatch_wal_lag_seconds{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0 20 0x7 12x10
      - series: statewatch_wal_lag_seconds{namespace="shop", job="sidecars", instance="b", agent="desk"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 3m, alertname: StatewatchWalLag, exp_alerts: []}
      - {eval_time: 11m, alertname: StatewatchWalLag, exp_alerts: []}
      - eval_time: 12m
        alertname: StatewatchWalLag
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: A sidecar of desk is 12s behind the WAL.
              runbook_url: docs/runbook.md#statewatchwallag
              runs_url: http://127.0.0.1:8480/runs?agent=desk

  - name: gauges alert once they have stayed up
    interval: 1m
    input_series:
      - series: statewatch_unwatched_tables{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x9 2x20
      - series: statewatch_policies_stale{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x9 1x20
      - series: statewatch_policies_stale{namespace="shop", job="sidecars", instance="b", agent="desk"}
        values: 0x30
      - series: statewatch_pending_approvals{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x9 3x20
    alert_rule_test:
      - {eval_time: 14m, alertname: StatewatchUnwatchedTables, exp_alerts: []}
      - eval_time: 15m
        alertname: StatewatchUnwatchedTables
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: Capture is missing on 2 of the tables that desk can write.
              runbook_url: docs/runbook.md#statewatchunwatchedtables
              runs_url: http://127.0.0.1:8480/runs?agent=desk
      - {eval_time: 14m, alertname: StatewatchPoliciesStale, exp_alerts: []}
      - eval_time: 15m
        alertname: StatewatchPoliciesStale
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: The policy files of desk do not load; the last good set is in force.
              runbook_url: docs/runbook.md#statewatchpoliciesstale
              runs_url: http://127.0.0.1:8480/runs?agent=desk
      - {eval_time: 19m, alertname: StatewatchApprovalsWaiting, exp_alerts: []}
      - eval_time: 20m
        alertname: StatewatchApprovalsWaiting
        exp_alerts:
          - exp_labels: {namespace: shop, severity: warning, agent: desk}
            exp_annotations:
              summary: Requests of desk have been waiting for approval for ten minutes.
              runbook_url: docs/runbook.md#statewatchapprovalswaiting
              runs_url: http://127.0.0.1:8480/approvals

  - name: a sidecar that stops answering, but no other target
    interval: 1m
    input_series:
      - series: up{namespace="shop", job="sidecars", instance="a"}
        values: 1x9 0x10
      - series: statewatch_open_runs{namespace="shop", job="sidecars", instance="a", agent="desk"}
        values: 0x9 stale
      - series: up{namespace="shop", job="node", instance="a"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 11m, alertname: StatewatchSidecarDown, exp_alerts: []}
      - eval_time: 12m
        alertname: StatewatchSidecarDown
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, job: sidecars, instance: a}
            exp_annotations:
              summary: The sidecar at a does not answer, so its agent may be unable to write.
              runbook_url: docs/runbook.md#statewatchsidecardown
              runs_url: http://127.0.0.1:8480/runs

  - name: a sidecar that never started
    interval: 1m
    input_series:
      - series: up{namespace="shop", job="desk-statewatch", instance="a"}
        values: 0x10
    alert_rule_test:
      - eval_time: 2m
        alertname: StatewatchSidecarDown
        exp_alerts:
          - exp_labels: {namespace: shop, severity: critical, job: desk-statewatch, instance: a}
            exp_annotations:
              summary: The sidecar at a does not answer, so its agent may be unable to write.
              runbook_url: docs/runbook.md#statewatchsidecardown
              runs_url: http://127.0.0.1:8480/runs
