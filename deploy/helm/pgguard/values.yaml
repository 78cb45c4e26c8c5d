image:
  # Required. There is no public image: build the Dockerfile and push it to your own registry.
  repository: ""
  tag: ""  # the chart's appVersion when empty
  pullPolicy: IfNotPresent
  pullSecrets: []

upstream:
  host: ""  # required
  port: 5432
  moreHosts: []  # such as standbys, each as HOST or HOST:PORT
  targetSessionAttrs: any  # primary, to follow a failover
  probeSecret: ""  # a Secret with dsn, such as "user=pgguard_probe password=..."
  sslmode: prefer
  caSecret: ""  # a Secret with ca.crt, for verify-ca and verify-full

replicas: 2

policy:
  # Easiest as --set-file policy.text=FILE. A change rolls the pods.
  text: |
    version = 1

    [[profile]]
    name = "default"
  # A ConfigMap of your own with policy.toml, in place of the text. Restart the pods after a change.
  existingConfigMap: ""

tls:
  secret: ""  # a kubernetes.io/tls Secret; with one, plaintext clients are refused

# A Secret with pgpass, libpq's password file, for token logins and for applying approved work.
# The latter also needs apply_approved in the policy, as config/writer.toml has it.
passfileSecret: ""
# A ConfigMap with issuers' public keys. In the policy, write keys = "/etc/pgguard/issuers/NAME".
# A change to it takes effect with no restart.
issuerKeysConfigMap: ""

auditLog: true  # to stdout; the process's own log goes to stderr
auditKeySecret: ""  # a Secret with key, under which the audit log's lines are chained
auditRequired: false  # refuse writes while the audit log cannot be written
maxSessions: 2000  # for each replica
extraArgs: []
# For the proxy and the console, such as {name: PGSSLROOTCERT, value: system}.
extraEnv: []

drain:
  delaySeconds: 5  # goes on accepting clients while the Service drops the pod
  graceSeconds: 25  # for open transactions, which are then rolled back

service:
  port: 6433
  # An agent's history and retry budget live in one replica, so keep sending it there.
  affinitySeconds: 10800

# A Secret with either or both of: webhook, the URL that hears of each request for approval, and
# dsn, a pg_monitor login with which to count those that wait.
approvalsSecret: ""
webhookKeySecret: ""  # a Secret with key, such as whsec_..., which signs each announcement

# The approvers' web console. It is one pod, since each sign-in is a connection of that pod's.
console:
  enabled: false
  database: ""  # offered at sign-in
  url: ""  # where people reach it, with any path; announcements and the status page link to it
  # It takes passwords, so it needs one of these two.
  tlsSecret: ""  # a kubernetes.io/tls Secret
  allowPlaintext: false  # for an ingress that ends TLS, or for kubectl port-forward
  # Single sign-on. Set url too, and register URL/oidc-callback with the provider.
  oidc:
    issuer: ""
    clientId: ""
    secret: ""  # a Secret with client-secret, and dsn, the console's own login as an approver
  extraArgs: []
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 1Gi

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. Give them the labels that it selects by.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# Keeps agents from going round the proxy. Give `postgres.podLabels` for a server in the cluster,
# `agents.podLabels` for one outside it, or both. An empty namespace means the release's.
networkPolicy:
  enabled: false
  postgres:
    # These pods then accept connections only from pgguard, its console, each other and `alsoFrom`.
    podLabels: {}
    namespace: ""
    alsoFrom: []  # NetworkPolicy peers: applications, backups, the operator, monitoring
  agents:
    # These pods can then reach only pgguard, DNS and `alsoTo`.
    podLabels: {}
    namespace: ""
    alsoTo: []  # NetworkPolicy egress rules, such as port 443 for a model's API
  # Peers that may reach the console, such as your ingress controller.
  consoleFrom: []
  # Peers that may read the metrics and the status page, which have no login.
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# One process uses at most one core. A CPU limit would stall every session at once.
resources:
  requests:
    cpu: 250m
    memory: 256Mi
  limits:
    memory: 1Gi

podAnnotations: {}
nodeSelector: {}
tolerations: []
