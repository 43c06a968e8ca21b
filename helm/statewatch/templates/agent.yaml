{{- if .Values.agent.containers }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "statewatch.metadata" (list . "" dict) | nindent 2 }}
spec:
  replicas: {{ int .Values.agent.replicas }}
  selector:
    matchLabels:
      {{- include "statewatch.podLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "statewatch.podLabels" . | fromYaml) .Values.agent.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (include "statewatch.podAnnotations" . | fromYaml) .Values.agent.podAnnotations | toYaml | nindent 8 }}
    spec:
      # A Service with a name like statewatch would otherwise add STATEWATCH_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int .Values.agent.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ toJson .Values.agent.podSecurityContext }}
      {{- with include "statewatch.placement" .Values.agent }}{{ . | trim | nindent 6 }}{{ end }}
      # These start in order and stop in reverse, so an agent that is finishing still has its tools.
      initContainers:
        {{- include "statewatch.sidecar" . | nindent 8 }}
        {{- range .Values.agent.toolServers }}
        {{- $native := merge (dict "restartPolicy" "Always") . }}
        {{- include "statewatch.withEnv" (list $native (include "statewatch.toolServerEnv" $)) | nindent 8 }}
        {{- end }}
      containers:
        {{- range .Values.agent.containers }}
        {{- $mounts := concat (.volumeMounts | default list) (include "statewatch.agentMounts" $ | fromYamlArray) }}
        {{- $container := empty $mounts | ternary . (merge (dict "volumeMounts" $mounts) .) }}
        {{- include "statewatch.withEnv" (list $container (include "statewatch.agentEnv" $)) | nindent 8 }}
        {{- end }}
      volumes:
        {{- include "statewatch.volumes" . | nindent 8 }}
        {{- with .Values.agent.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- else if .Values.agent.toolServers }}
{{- fail "agent.toolServers needs agent.containers: there is no pod to put them in." }}
{{- end }}
