{{/*
The parts that put the sidecar into a pod. From a chart that depends on this one, pass
.Subcharts.statewatch as the context.
*/}}

{{/* The pod's labels: the PodMonitor and the NetworkPolicy select by them. */}}
{{- define "statewatch.podLabels" -}}
statewatch/sidecar: {{ include "statewatch.fullname" . | quote }}
{{- end }}

{{/* The pod's annotations: settings are read once, so a change must replace the pod. */}}
{{- define "statewatch.podAnnotations" -}}
statewatch/config: {{ print (include "statewatch.config" .) .Values.review.instructions | sha256sum | quote }}
{{- end }}

{{/* Items of initContainers. Put them before the tool servers, so that they stop after those. */}}
{{- define "statewatch.sidecar" -}}
{{- /* The sidecar is not started until it reaches the database, so a proxy has to come first. */ -}}
{{- with .Values.database.proxies }}{{ include "statewatch.companions" . | trim }}
{{ end -}}
- name: statewatch
  restartPolicy: Always
  {{- include "statewatch.container" . | nindent 2 }}
  args:
    - serve
    - --config
    - /etc/statewatch/config/statewatch.yaml
    {{- if eq .Values.mode "observe" }}
    - --mode
    - observe
    {{- end }}
  env:
    {{- include "statewatch.secretEnv" (dict
      "STATEWATCH_DATABASE" .Values.database.urlSecret
      "STATEWATCH_REVIEW_API_KEY" .Values.review.apiKeySecret
      "STATEWATCH_LEDGER" .Values.database.ledgerUrlSecret) | trim | nindent 4 }}
    {{- with .Values.sidecar.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  ports:
    - {name: sw-metrics, containerPort: {{ int .Values.sidecar.metricsPort }}}
  # The containers after this one start once it takes connections.
  startupProbe:
    httpGet: {path: /readyz, port: {{ int .Values.sidecar.metricsPort }}}
    periodSeconds: 1
    failureThreshold: 120
  readinessProbe:
    httpGet: {path: /readyz, port: {{ int .Values.sidecar.metricsPort }}}
    periodSeconds: 5
    timeoutSeconds: 5
  # Patient, since a restart ends the open runs and judging a bulk write can take seconds.
  livenessProbe:
    httpGet: {path: /healthz, port: {{ int .Values.sidecar.metricsPort }}}
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: 6
  resources:
    {{- toYaml .Values.sidecar.resources | nindent 4 }}
  volumeMounts:
    - {name: statewatch-config, mountPath: /etc/statewatch/config, readOnly: true}
    {{- if include "statewatch.policyConfigMap" . }}
    - {name: statewatch-policies, mountPath: /etc/statewatch/policies, readOnly: true}
    {{- end }}
    {{- if .Values.sidecar.signingKeySecret }}
    - {name: statewatch-signing, mountPath: /etc/statewatch/signing, readOnly: true}
    {{- end }}
    {{- if .Values.sidecar.tlsSecretName }}
    - {name: statewatch-tls, mountPath: /etc/statewatch/tls, readOnly: true}
    {{- end }}
    {{- with .Values.database.volumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

{{/* Items of the pod's volumes. */}}
{{- define "statewatch.volumes" -}}
- name: statewatch-config
  configMap:
    name: {{ include "statewatch.fullname" . | quote }}
{{- with include "statewatch.policyConfigMap" . }}
- name: statewatch-policies
  configMap:
    name: {{ quote . }}
{{- end }}
{{- with .Values.sidecar.signingKeySecret }}
- name: statewatch-signing
  secret:
    secretName: {{ quote .name }}
    items:
      - {key: {{ quote .key }}, path: key.pem}
{{- end }}
{{- with .Values.sidecar.tlsSecretName }}
- name: statewatch-tls
  secret:
    secretName: {{ quote . }}
    items:
      - {key: tls.crt, path: tls.crt}
      - {key: tls.key, path: tls.key}
- name: statewatch-ca # apart, so that the agent never sees the key
  secret:
    secretName: {{ quote . }}
    items:
      - {key: ca.crt, path: ca.crt}
{{- end }}
{{- with .Values.database.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Items of the agent's env. */}}
{{- define "statewatch.agentEnv" -}}
- name: STATEWATCH_URL
  value: {{ empty .Values.sidecar.tlsSecretName | ternary "http" "https" }}://127.0.0.1:{{ .Values.config.http_listen | default 8400 | toString | splitList ":" | last }}
{{- if .Values.sidecar.tlsSecretName }}
- name: STATEWATCH_CA_FILE
  value: /etc/statewatch/ca/ca.crt
{{- end }}
{{- end }}

{{/* Items of the agent's volumeMounts. */}}
{{- define "statewatch.agentMounts" -}}
{{- if .Values.sidecar.tlsSecretName -}}
- {name: statewatch-ca, mountPath: /etc/statewatch/ca, readOnly: true}
{{- end }}
{{- end }}

{{/* Items of a tool server's env. Without a gate there are none. */}}
{{- define "statewatch.toolServerEnv" -}}
{{- if not (include "statewatch.readsWal" .) -}}
{{- $port := .Values.config.pg_listen | default 6432 | toString | splitList ":" | last -}}
{{- $role := urlquery .Values.database.role | replace "+" "%20" -}}
{{- $name := urlquery .Values.database.name | replace "+" "%20" -}}
- name: DATABASE_URL
  value: postgresql://{{ $role }}@127.0.0.1:{{ $port }}/{{ $name }}
{{- end }}
{{- end }}

{{- define "statewatch.policyConfigMap" -}}
{{- if and .Values.policies.existingConfigMap .Values.policies.files -}}
{{- fail "Give policies.files or policies.existingConfigMap, not both." -}}
{{- else if .Values.policies.files -}}
{{- include "statewatch.fullname" . }}-policies
{{- else -}}
{{- .Values.policies.existingConfigMap -}}
{{- end -}}
{{- end }}

{{/* statewatch.yaml, written as JSON so that no value changes its type on the way. */}}
{{- define "statewatch.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $_ := set $config "agent" (.Values.agent.name | default .Release.Name) -}}
{{- $_ = set $config "metrics_listen" (printf "%s:%d" .Values.listenHost (int .Values.sidecar.metricsPort)) -}}
{{- if include "statewatch.readsWal" . -}}
{{- $_ = set $config "capture" "wal" -}}
{{- end -}}
{{- if include "statewatch.policyConfigMap" . -}}
{{- $_ = set $config "policies" (list "/etc/statewatch/policies") -}}
{{- end -}}
{{- if .Values.review.instructions -}}
{{- $_ = set $config "review" (merge (dict "instructions" (list "/etc/statewatch/config/instructions.md")) ($config.review | default dict)) -}}
{{- end -}}
{{- if .Values.sidecar.signingKeySecret -}}
{{- $_ = set $config "signing_key" "/etc/statewatch/signing/key.pem" -}}
{{- end -}}
{{- if .Values.sidecar.tlsSecretName -}}
{{- $_ = set $config "http_tls_cert" "/etc/statewatch/tls/tls.crt" -}}
{{- $_ = set $config "http_tls_key" "/etc/statewatch/tls/tls.key" -}}
{{- end -}}
{{- toPrettyJson $config -}}
{{- end }}

{{/* Takes a list: a user's container, and env items to add unless it sets them itself. */}}
{{- define "statewatch.withEnv" -}}
{{- $container := deepCopy (index . 0) -}}
{{- $env := $container.env | default list -}}
{{- $own := list -}}
{{- range $env }}{{ $own = append $own .name }}{{ end -}}
{{- range index . 1 | fromYamlArray -}}
{{- if not (has .name $own) }}{{ $env = prepend $env . }}{{ end -}}
{{- end -}}
{{- set $container "env" $env | list | toYaml -}}
{{- end }}
