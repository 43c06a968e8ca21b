{{- if .Values.console.enabled }}
{{- $selector := dict "statewatch/console" (include "statewatch.fullname" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "statewatch.metadata" (list . "-console" dict) | nindent 2 }}
spec:
  replicas: {{ int .Values.console.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $selector }}
    spec:
      enableServiceLinks: false
      {{- if not .Values.console.serviceAccountName }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with include "statewatch.placement" .Values.console }}{{ . | trim | nindent 6 }}{{ end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with concat (.Values.database.proxies | default list) (.Values.console.extraContainers | default list) }}
      initContainers:
        {{- include "statewatch.companions" . | trim | nindent 8 }}
      {{- end }}
      containers:
        - name: console
          {{- include "statewatch.container" . | nindent 10 }}
          args: [console]
          env:
            - name: STATEWATCH_CONSOLE_LISTEN
              value: {{ printf "%s:8480" .Values.listenHost | quote }}
            {{- include "statewatch.secretEnv" (dict
              "STATEWATCH_LEDGER" .Values.database.ledgerUrlSecret
              "STATEWATCH_CONSOLE_APPROVERS" .Values.console.approversSecret
              "STATEWATCH_CONSOLE_VIEWERS" .Values.console.viewersSecret) | trim | nindent 12 }}
            {{- with .Values.console.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8480}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.console.resources | nindent 12 }}
          volumeMounts: {{ toJson .Values.database.volumeMounts }}
      volumes: {{ toJson .Values.database.volumes }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "statewatch.metadata" (list . "-console" dict) | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 8480, targetPort: http}
{{- end }}
