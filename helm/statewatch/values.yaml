# Every `...Secret` names a key of a Secret that you create. The chart holds no credential.

image:
  repository: statewatch # build the Dockerfile and push it to your own registry
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# `wal` reads the database's changes instead of standing in their way; see docs/wal.md. The ledger
# is then in another database, and tool servers keep the connections that they have.
capture: gate

database:
  name: app
  role: agent # the gated login, used by the agent alone; or the one that reads the WAL
  schemas: [public]
  tables: [] # globs for init --table
  exclude: [] # and for init --exclude
  keepIdentity: [] # and for init --keep-identity, with `capture: wal`
  urlSecret: {name: statewatch, key: database-url} # as that role
  ledgerUrlSecret: {name: statewatch, key: ledger-url} # as statewatch_ledger
  # Files that the URLs name, such as a CA certificate, for the sidecar, init and the console.
  volumes: []
  volumeMounts: []
  # Containers that lead to the database, such as the Cloud SQL Auth Proxy. They start first in the
  # pods of the agent, init and the console. Give each a startupProbe, so that the rest waits for it.
  proxies: []

# `statewatch init`, as a Job before each install and upgrade.
init:
  enabled: true
  ownerUrlSecret: {name: statewatch-owner, key: url} # given to this Job and nothing else
  ledgerOwnerUrlSecret: {name: statewatch-owner, key: ledger-url} # likewise; for `capture: wal`
  # For roles that init creates: the passwords in the two URLs above. Set them to null if both
  # roles exist, and only then: init would make up passwords and print them in the Job's log.
  rolePasswordSecret: {name: statewatch, key: role-password}
  ledgerPasswordSecret: {name: statewatch, key: ledger-password}
  hookWeight: 10 # keep it above that of your migration hook
  serviceAccountName: "" # it must exist before the install, since the Job runs first
  extraContainers: [] # they start before it, and stop when it does
  nodeSelector: {}
  tolerations: []
  affinity: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 256Mi}

# Changed policies reach running pods without a restart.
policies:
  files: {} # file name: the policy's text
  existingConfigMap: "" # instead of `files`

# `observe` is the emergency switch: no policy refuses anything.
mode: enforce

# Any other keys of statewatch.yaml, such as mcp, attribution, redact and limits.
config: {}

# A model's review of ended runs. It is off until `config.review` has a `url` and a `model`.
review:
  apiKeySecret: null
  instructions: "" # the text of the rules that the agent was given; use --set-file

# Where metrics and the console listen: probes come from outside the pod. "[::]" for IPv6.
listenHost: 0.0.0.0

sidecar:
  metricsPort: 9464
  signingKeySecret: null # a PEM Ed25519 key for the ledger's checkpoints
  # HTTPS for MCP and the run API: a Secret with tls.crt (for 127.0.0.1), tls.key and ca.crt.
  tlsSecretName: ""
  env: [] # OTEL_*, or STATEWATCH_REDACT_KEY and the like by secretKeyRef
  resources:
    requests: {cpu: 100m, memory: 160Mi}
    limits: {memory: 512Mi}

# Of the sidecar, the init Job and the console.
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# A Deployment is made only if `containers` is given. Leave it empty to use the named templates.
agent:
  name: "" # the `agent` label; the release's name if empty
  replicas: 1
  containers: [] # each is given STATEWATCH_URL
  toolServers: [] # containers too; behind the gate, each is given a DATABASE_URL for it
  volumes: []
  serviceAccountName: ""
  terminationGracePeriodSeconds: 60 # your containers' time to stop, plus the sidecar's drain
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

console:
  enabled: false
  replicas: 1
  approversSecret: {name: statewatch-console, key: approvers} # NAME=TOKEN,NAME=TOKEN
  viewersSecret: null
  env: [] # STATEWATCH_CONSOLE_*, to sit behind an identity proxy
  serviceAccountName: ""
  extraContainers: [] # they start before it, and stop when it does
  nodeSelector: {}
  tolerations: []
  affinity: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The rules cover every agent that Prometheus scrapes, so enable them in one release only.
# With `capture: wal` they lack the alerts on the gate: if any release has a gate, choose that one.
prometheusRule:
  enabled: false
  objective: 0.99 # the share of judged runs that should pass
  runbookUrl: docs/runbook.md # where you publish that page
  # Where people open the console, for the alerts' links. It may hold {{ $labels.namespace }}.
  consoleUrl: http://127.0.0.1:8480
  labels: {}

# A ConfigMap for Grafana's dashboard loader. Its queries need the rules.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Closes the agent's pods and the console to all incoming traffic but this.
networkPolicy:
  enabled: false
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  consoleFrom: []
  agentIngress: [] # whole ingress rules, for the agent's own ports
