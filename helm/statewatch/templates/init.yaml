{{- if .Values.init.enabled }}
{{- $wal := include "statewatch.readsWal" . }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "statewatch.metadata" (list . "-init" dict) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ int .Values.init.hookWeight | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 280 # within Helm's default timeout
  template:
    metadata:
      labels:
        {{- include "statewatch.labels" . | nindent 8 }}
        app.kubernetes.io/component: init
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      {{- if not .Values.init.serviceAccountName }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with include "statewatch.placement" .Values.init }}{{ . | trim | nindent 6 }}{{ end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with concat (.Values.database.proxies | default list) (.Values.init.extraContainers | default list) }}
      initContainers:
        {{- include "statewatch.companions" . | trim | nindent 8 }}
      {{- end }}
      containers:
        - name: init
          {{- include "statewatch.container" . | nindent 10 }}
          args:
            - init
            {{- if $wal }}
            - --capture
            - wal
            {{- end }}
            - --role
            - {{ .Values.database.role | quote }}
            {{- range .Values.database.schemas }}
            - --schema
            - {{ quote . }}
            {{- end }}
            {{- range .Values.database.tables }}
            - --table
            - {{ quote . }}
            {{- end }}
            {{- range .Values.database.exclude }}
            - --exclude
            - {{ quote . }}
            {{- end }}
            {{- range .Values.database.keepIdentity }}
            - --keep-identity
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "statewatch.secretEnv" (dict
              "STATEWATCH_DATABASE" .Values.init.ownerUrlSecret
              "STATEWATCH_ROLE_PASSWORD" .Values.init.rolePasswordSecret
              "STATEWATCH_LEDGER_PASSWORD" (empty $wal | ternary .Values.init.ledgerPasswordSecret dict)) | trim | nindent 12 }}
          resources:
            {{- toYaml .Values.init.resources | nindent 12 }}
          volumeMounts: {{ toJson .Values.database.volumeMounts }}
        {{- if $wal }}
        - name: ledger
          {{- include "statewatch.container" . | nindent 10 }}
          args: [init, --ledger-only]
          env:
            {{- include "statewatch.secretEnv" (dict
              "STATEWATCH_DATABASE" (required "`capture: wal` needs init.ledgerOwnerUrlSecret." .Values.init.ledgerOwnerUrlSecret)
              "STATEWATCH_LEDGER_PASSWORD" .Values.init.ledgerPasswordSecret) | trim | nindent 12 }}
          resources:
            {{- toYaml .Values.init.resources | nindent 12 }}
          volumeMounts: {{ toJson .Values.database.volumeMounts }}
        {{- end }}
      volumes: {{ toJson .Values.database.volumes }}
{{- end }}
