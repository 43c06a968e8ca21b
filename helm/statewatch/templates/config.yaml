{{- $elsewhere := dict
  "database" "database.urlSecret"
  "ledger" "database.ledgerUrlSecret"
  "agent" "agent.name"
  "mode" "mode"
  "capture" "capture"
  "policies" "policies.files"
  "metrics_listen" "listenHost and sidecar.metricsPort"
  "pg_password" "a secretKeyRef for STATEWATCH_PG_PASSWORD in sidecar.env"
  "http_token" "a secretKeyRef for STATEWATCH_HTTP_TOKEN in sidecar.env"
  "review.api_key" "review.apiKeySecret"
  "redact.key" "a secretKeyRef for STATEWATCH_REDACT_KEY in sidecar.env"
  "alarms.webhook" "a secretKeyRef for STATEWATCH_ALARMS_WEBHOOK in sidecar.env"
  "approvals.webhook" "a secretKeyRef for STATEWATCH_APPROVALS_WEBHOOK in sidecar.env" }}
{{- range $key, $instead := $elsewhere }}
{{- $found := $.Values.config }}
{{- range splitList "." $key }}
{{- if kindIs "map" $found }}{{ $found = get $found . }}{{ else }}{{ $found = "" }}{{ end }}
{{- end }}
{{- if $found }}
{{- fail (printf "config.%s does not belong in the ConfigMap; use %s." $key $instead) }}
{{- end }}
{{- end }}
{{- if include "statewatch.readsWal" . }}
{{- if .Values.config.pg_listen }}{{ fail "config.pg_listen is the gate's, and `capture: wal` has none." }}{{ end }}
{{- else if .Values.database.keepIdentity }}
{{- fail "database.keepIdentity goes with `capture: wal`." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "statewatch.metadata" (list . "" dict) | nindent 2 }}
data:
  statewatch.yaml: |
    {{- include "statewatch.config" . | nindent 4 }}
  {{- with .Values.review.instructions }}
  instructions.md: {{ toJson . }}
  {{- end }}
{{- with .Values.policies.files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "statewatch.metadata" (list $ "-policies" dict) | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
