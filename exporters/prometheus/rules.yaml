# Recording and alert rules for statewatch. The Helm chart and the dashboard use this same file.
#
# Every rule keeps `namespace`, by which the Prometheus Operator routes an alert to its team.
# `runs_url` opens the console: replace its address here, or set the chart's `consoleUrl`.
groups:
  - name: statewatch
    rules:
      # The share of judged runs that should pass.
      - record: statewatch:state_correctness:objective
        expr: vector(0.99)

      # These count as "now less five minutes ago, or else all of it". Unlike increase(), that
      # gives whole numbers, and includes the count with which a series first appears: a new model
      # or workflow, or a pod whose run ended before its first scrape.
      - record: statewatch:runs_and_rehearsals:increase5m
        expr: |
          sum by (namespace, agent, workflow, verdict) (
            last_over_time(statewatch_runs_total[5m])
              - last_over_time(statewatch_runs_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_runs_total[5m])
          )
      - record: statewatch:silent_failures:increase5m
        expr: |
          sum by (namespace, agent, workflow, committed) (
            last_over_time(statewatch_silent_failures_total[5m])
              - last_over_time(statewatch_silent_failures_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_silent_failures_total[5m])
          )
      - record: statewatch:commits:increase5m
        expr: |
          sum by (namespace, agent, workflow, decision) (
            last_over_time(statewatch_commits_total[5m])
              - last_over_time(statewatch_commits_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_commits_total[5m])
          )
      - record: statewatch:blocks:increase5m
        expr: |
          sum by (namespace, agent, policy, rule, decision) (
            last_over_time(statewatch_blocks_total[5m])
              - last_over_time(statewatch_blocks_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_blocks_total[5m])
          )
      - record: statewatch:tool_calls:increase5m
        expr: |
          sum by (namespace, agent, tool, outcome) (
            last_over_time(statewatch_tool_calls_total[5m])
              - last_over_time(statewatch_tool_calls_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_tool_calls_total[5m])
          )
      - record: statewatch:reviews:increase5m
        expr: |
          sum by (namespace, agent, workflow, verdict) (
            last_over_time(statewatch_reviews_total[5m])
              - last_over_time(statewatch_reviews_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_reviews_total[5m])
          )
      # Last, so that a scrape which lands between two rules cannot make a rehearsal look real.
      - record: statewatch:rehearsals:increase5m
        expr: |
          sum by (namespace, agent, workflow, verdict, silent) (
            last_over_time(statewatch_rehearsals_total[5m])
              - last_over_time(statewatch_rehearsals_total[15m] offset 5m) >= 0
            or last_over_time(statewatch_rehearsals_total[5m])
          )

      # Production runs: a rehearsal changes nothing and spends no error budget.
      - record: statewatch:runs:increase5m
        expr: |
          clamp_min(
            statewatch:runs_and_rehearsals:increase5m
              - sum without (silent) (statewatch:rehearsals:increase5m),
            0
          )
          or statewatch:runs_and_rehearsals:increase5m
      - record: statewatch:judged_runs:increase5m
        expr: sum without (verdict) (statewatch:runs:increase5m{verdict=~"pass|fail"})
      - record: statewatch:failed_runs:increase5m
        expr: sum without (verdict) (statewatch:runs:increase5m{verdict="fail"})

      # Long windows add up the short one, so their cost does not grow with the number of pods.
      - record: statewatch:failed_runs:ratio5m
        expr: statewatch:failed_runs:increase5m / (statewatch:judged_runs:increase5m > 0)
      - record: statewatch:failed_runs:ratio30m
        expr: |
          sum_over_time(statewatch:failed_runs:increase5m[30m])
            / (sum_over_time(statewatch:judged_runs:increase5m[30m]) > 0)
      - record: statewatch:failed_runs:ratio1h
        expr: |
          sum_over_time(statewatch:failed_runs:increase5m[1h])
            / (sum_over_time(statewatch:judged_runs:increase5m[1h]) > 0)
      - record: statewatch:failed_runs:ratio6h
        expr: |
          sum_over_time(statewatch:failed_runs:increase5m[6h])
            / (sum_over_time(statewatch:judged_runs:increase5m[6h]) > 0)

      # A count rose, or its series is new, or its sidecar restarted and has failed already.
      - alert: StatewatchSilentFailure
        expr: |
          group by (namespace, agent, workflow) (
            increase(statewatch_silent_failures_total{committed="true"}[10m]) > 0
            or (
              last_over_time(statewatch_silent_failures_total{committed="true"}[10m]) > 0
              unless last_over_time(statewatch_silent_failures_total{committed="true"}[1h] offset 10m)
            )
            or (
              statewatch_silent_failures_total{committed="true"} > 0
              and on (job, instance) delta(process_start_time_seconds[10m]) > 2
            )
          )
        labels:
          severity: critical
        annotations:
          summary: A {{ $labels.workflow }} run of {{ $labels.agent }} looked fine and left the database wrong.
          runbook_url: docs/runbook.md#statewatchsilentfailure
          runs_url: http://127.0.0.1:8480/runs?silent=1&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      - alert: StatewatchSilentFailureRolledBack
        expr: |
          sum without (committed) (statewatch:silent_failures:increase5m{committed="false"}) > 0
          unless
          sum without (committed) (statewatch:silent_failures:increase5m{committed="false"})
            <= sum without (verdict, silent) (statewatch:rehearsals:increase5m{silent="true"})
        labels:
          severity: warning
        annotations:
          summary: A {{ $labels.workflow }} run of {{ $labels.agent }} looked fine, was wrong and was rolled back.
          runbook_url: docs/runbook.md#statewatchsilentfailurerolledback
          runs_url: http://127.0.0.1:8480/runs?silent=1&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      # A model's opinion is sometimes mistaken, so it wakes nobody.
      - alert: StatewatchSuspectRun
        expr: sum without (verdict) (statewatch:reviews:increase5m{verdict="suspect"}) > 0
        labels:
          severity: warning
        annotations:
          summary: A model suspects that a {{ $labels.workflow }} run of {{ $labels.agent }} did not do what was asked.
          runbook_url: docs/runbook.md#statewatchsuspectrun
          runs_url: http://127.0.0.1:8480/reviews?review=suspect&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      - alert: StatewatchReviewsFailing
        expr: |
          sum without (verdict, workflow) (statewatch:reviews:increase5m{verdict="error"})
            > sum without (verdict, workflow) (statewatch:reviews:increase5m) / 2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most reviews of {{ $labels.agent }} get no usable answer.
          runbook_url: docs/runbook.md#statewatchreviewsfailing
          runs_url: http://127.0.0.1:8480/reviews?review=error&agent={{ $labels.agent | urlquery }}

      # The last term asks for three failed runs (each is in five one-minute steps), so that a
      # quiet workflow's single failure is not a burn.
      - alert: StatewatchCorrectnessFastBurn
        expr: |
          statewatch:failed_runs:ratio1h > 14.4 * (1 - scalar(statewatch:state_correctness:objective))
          and statewatch:failed_runs:ratio5m > 14.4 * (1 - scalar(statewatch:state_correctness:objective))
          and sum_over_time(statewatch:failed_runs:increase5m[1h:1m]) / 5 >= 3
        labels:
          severity: critical
        annotations:
          summary: '{{ $value | humanizePercentage }} of {{ $labels.workflow }} runs of {{ $labels.agent }} failed in the last hour.'
          runbook_url: docs/runbook.md#statewatchcorrectnessfastburn
          runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      - alert: StatewatchCorrectnessSlowBurn
        expr: |
          statewatch:failed_runs:ratio6h > 6 * (1 - scalar(statewatch:state_correctness:objective))
          and statewatch:failed_runs:ratio30m > 6 * (1 - scalar(statewatch:state_correctness:objective))
          and sum_over_time(statewatch:failed_runs:increase5m[6h:1m]) / 5 >= 3
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of {{ $labels.workflow }} runs of {{ $labels.agent }} failed in the last six hours.'
          runbook_url: docs/runbook.md#statewatchcorrectnessslowburn
          runs_url: http://127.0.0.1:8480/runs?verdict=fail&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      # Ten in five minutes, and over three times what is usual for that rule.
      - alert: StatewatchBlocksSurge
        expr: |
          statewatch:blocks:increase5m{decision="blocked"} >= 10
          unless
          statewatch:blocks:increase5m{decision="blocked"}
            <= 3 * avg_over_time(statewatch:blocks:increase5m{decision="blocked"}[6h] offset 30m)
        labels:
          severity: warning
        annotations:
          summary: Rule {{ $labels.policy }}/{{ $labels.rule }} refused {{ $labels.agent }} {{ $value }} times in five minutes.
          runbook_url: docs/runbook.md#statewatchblockssurge
          runs_url: http://127.0.0.1:8480/blocked?decision=blocked&agent={{ $labels.agent | urlquery }}&rule={{ $labels.rule | urlquery }}

      - alert: StatewatchUnjudged
        expr: |
          group by (namespace, agent, workflow) (
            max_over_time(statewatch:runs:increase5m{verdict="error"}[10m]) > 0
            or max_over_time(statewatch:commits:increase5m{decision="error"}[10m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: Runs or commits of {{ $labels.agent }} in {{ $labels.workflow }} could not be judged.
          runbook_url: docs/runbook.md#statewatchunjudged
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      - alert: StatewatchUnchecked
        expr: |
          group by (namespace, agent, workflow) (
            max_over_time(statewatch:runs:increase5m{verdict="unchecked"}[10m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: No policy applied to {{ $labels.workflow }} runs of {{ $labels.agent }}.
          runbook_url: docs/runbook.md#statewatchunchecked
          runs_url: http://127.0.0.1:8480/runs?verdict=unchecked&agent={{ $labels.agent | urlquery }}{{ if ne $labels.workflow "other" }}&workflow={{ $labels.workflow | urlquery }}{{ end }}

      - alert: StatewatchEffectsUnseen
        expr: |
          group by (namespace, agent, server, kind) (
            last_over_time(statewatch_warnings_total[5m])
              - last_over_time(statewatch_warnings_total[15m] offset 15m) > 0
            or last_over_time(statewatch_warnings_total[5m]) > 0
              unless last_over_time(statewatch_warnings_total[15m] offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: The tool server {{ $labels.server }} of {{ $labels.agent }} may change what statewatch does not see ({{ $labels.kind }}).
          runbook_url: docs/runbook.md#statewatcheffectsunseen
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      # A call was refused, or for five minutes a tenth of them have waited for over 5 s.
      - alert: StatewatchCallsQueued
        expr: |
          group by (namespace, agent, queue) (
            increase(statewatch_queue_refusals_total[15m]) > 0
            or histogram_quantile(0.9, rate(statewatch_queue_wait_seconds_bucket[5m])) > 5
              and min_over_time(statewatch_queued_calls[5m]) > 0
          )
        labels:
          severity: warning
        annotations:
          summary: Calls of {{ $labels.agent }} wait long for their turn, or are refused, in the queue {{ $labels.queue }}.
          runbook_url: docs/runbook.md#statewatchcallsqueued
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchUnwatchedTables
        expr: max by (namespace, agent) (statewatch_unwatched_tables) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Capture is missing on {{ $value }} of the tables that {{ $labels.agent }} can write.
          runbook_url: docs/runbook.md#statewatchunwatchedtables
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      # Well before the 30 s at which, by default, the open runs end as errors.
      - alert: StatewatchWalLag
        expr: max by (namespace, agent) (statewatch_wal_lag_seconds) > 5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A sidecar of {{ $labels.agent }} is {{ $value | humanizeDuration }} behind the WAL.
          runbook_url: docs/runbook.md#statewatchwallag
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchPoliciesStale
        expr: max by (namespace, agent) (statewatch_policies_stale) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The policy files of {{ $labels.agent }} do not load; the last good set is in force.
          runbook_url: docs/runbook.md#statewatchpoliciesstale
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchApprovalsWaiting
        expr: max by (namespace, agent) (statewatch_pending_approvals) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests of {{ $labels.agent }} have been waiting for approval for ten minutes.
          runbook_url: docs/runbook.md#statewatchapprovalswaiting
          runs_url: http://127.0.0.1:8480/approvals

      # A sidecar is known by its job's name, or by what it exposed before it went away.
      - alert: StatewatchSidecarDown
        expr: |
          up{job=~".*statewatch.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(statewatch_open_runs[1h]))
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The sidecar at {{ $labels.instance }} does not answer, so its agent may be unable to write.
          runbook_url: docs/runbook.md#statewatchsidecardown
          runs_url: http://127.0.0.1:8480/runs

      # Starting and stopping are no trouble, and two of the reasons have alerts of their own.
      - alert: StatewatchNotReady
        expr: max by (namespace, agent, reason) (statewatch_unready{reason!~"lifecycle|unsealed|commits"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: A sidecar of {{ $labels.agent }} cannot do its job ({{ $labels.reason }}).
          runbook_url: docs/runbook.md#statewatchnotready
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchUnsealedEntries
        expr: max by (namespace, agent) (statewatch_unready{reason="unsealed"}) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Ledger entries of {{ $labels.agent }} are not being sealed.
          runbook_url: docs/runbook.md#statewatchunsealedentries
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchCommitsFailing
        expr: sum by (namespace, agent) (increase(statewatch_failed_commits_total[5m])) >= 3
        labels:
          severity: critical
        annotations:
          summary: Commits of {{ $labels.agent }} are failing for a fault of the database or the ledger.
          runbook_url: docs/runbook.md#statewatchcommitsfailing
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}

      - alert: StatewatchLeaseLost
        expr: sum by (namespace, agent) (increase(statewatch_lost_leases_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: A sidecar of {{ $labels.agent }} lost its lease, and its open runs were abandoned.
          runbook_url: docs/runbook.md#statewatchleaselost
          runs_url: http://127.0.0.1:8480/runs?agent={{ $labels.agent | urlquery }}
