{{/* Short enough for the longest suffix, and always with "statewatch", which an alert looks for. */}}
{{- define "statewatch.fullname" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 31 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- contains "statewatch" $name | ternary $name (printf "%s-statewatch" $name) -}}
{{- end }}

{{- define "statewatch.labels" -}}
app.kubernetes.io/name: statewatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Not empty if the WAL is read. Values that are reused from an older release have no `capture`. */}}
{{- define "statewatch.readsWal" -}}
{{- if eq (.Values.capture | default "gate") "wal" }}true{{ end -}}
{{- end }}

{{/* The metadata of an object. Takes a list: the context, a suffix for the name, more labels. */}}
{{- define "statewatch.metadata" -}}
{{- $root := index . 0 -}}
name: {{ printf "%s%s" (include "statewatch.fullname" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "statewatch.labels" $root | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{/* What every container of statewatch's own image has. */}}
{{- define "statewatch.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{/* Who a pod runs as, and where. Takes the values of agent, init or console. */}}
{{- define "statewatch.placement" -}}
{{- range $key, $value := pick . "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Items of initContainers that start first and stop last, such as a proxy to the database. */}}
{{- define "statewatch.companions" -}}
{{- range . }}
- {{ merge (dict "restartPolicy" "Always") . | toJson }}
{{- end }}
{{- end }}

{{/* Takes a dict from variable names to references; null references are left out. */}}
{{- define "statewatch.secretEnv" -}}
{{- range $name, $reference := . }}
{{- with $reference }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
