{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "statewatch.metadata" (list . "" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "statewatch.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: sw-metrics
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "statewatch.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- $rules := .Files.Get "files/rules.yaml"
    | replace "vector(0.99)" (printf "vector(%v)" .Values.prometheusRule.objective)
    | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl
    | replace "http://127.0.0.1:8480" (.Values.prometheusRule.consoleUrl | default "http://127.0.0.1:8480" | trimSuffix "/") }}
  {{- if include "statewatch.readsWal" . }}
  {{- $parsed := fromYaml $rules }}
  {{- range $group := $parsed.groups }}
  {{- $kept := list }}
  {{- range $group.rules }}
  {{- if not (has .alert (list "StatewatchSilentFailureRolledBack" "StatewatchCommitsFailing")) }}{{ $kept = append $kept . }}{{ end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
  {{- end }}
  {{- $rules = toYaml $parsed }}
  {{- end }}
  {{- $rules | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "statewatch.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  statewatch.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
