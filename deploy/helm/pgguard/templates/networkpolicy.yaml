{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- if not (or $policy.postgres.podLabels $policy.agents.podLabels) }}
{{- fail "Set networkPolicy.postgres.podLabels or networkPolicy.agents.podLabels: with neither, agents can still go round pgguard." }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pgguard.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pgguard.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6433
    {{- with $policy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: 9433
    {{- end }}
{{- if $policy.postgres.podLabels }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pgguard.name" . }}-postgres
  namespace: {{ $policy.postgres.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "pgguard.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $policy.postgres.podLabels }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- include "pgguard.peer" . | nindent 8 }}
        - podSelector:
            matchLabels: {{ toJson $policy.postgres.podLabels }}
        {{- if (.Values.console).enabled }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
          podSelector:
            matchLabels:
              {{- include "pgguard.console.selector" . | nindent 14 }}
        {{- end }}
        {{- with $policy.postgres.alsoFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- if $policy.agents.podLabels }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pgguard.name" . }}-agents
  namespace: {{ $policy.agents.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "pgguard.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $policy.agents.podLabels }}
  policyTypes: [Egress]
  egress:
    - to:
        {{- include "pgguard.peer" . | nindent 8 }}
      ports:
        - port: 6433
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- with $policy.agents.alsoTo }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
