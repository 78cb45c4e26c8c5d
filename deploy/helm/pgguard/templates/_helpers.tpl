{{- define "pgguard.name" -}}
{{- ternary .Release.Name (printf "%s-pgguard" .Release.Name) (contains "pgguard" .Release.Name) -}}
{{- end }}

{{- define "pgguard.selector" -}}
app.kubernetes.io/name: pgguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pgguard.labels" -}}
{{ include "pgguard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "pgguard.metadata" -}}
name: {{ include "pgguard.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pgguard.labels" . | nindent 2 }}
{{- end }}

{{/* pgguard's pods, as a NetworkPolicy in any namespace names them. */}}
{{- define "pgguard.peer" -}}
- namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
  podSelector:
    matchLabels:
      {{- include "pgguard.selector" . | nindent 6 }}
{{- end }}

{{- define "pgguard.upstream" -}}
{{- with .Values.upstream -}}
postgresql://{{ required "Set upstream.host to the Postgres server's name." .host }}:{{ int .port }}
{{- range .moreHosts }},{{ . }}{{ if not (regexMatch ":[0-9]+$" .) }}:{{ int $.Values.upstream.port }}{{ end }}{{ end -}}
?sslmode={{ .sslmode }}
{{- if ne (.targetSessionAttrs | default "any") "any" }}&target_session_attrs={{ .targetSessionAttrs }}{{ end }}
{{- if .caSecret }}&sslrootcert=/etc/pgguard/upstream/ca.crt{{ end }}
{{- end }}
{{- end }}

{{/* Another name, so that nothing which selects the proxy's pods takes in the console's. */}}
{{- define "pgguard.console.selector" -}}
app.kubernetes.io/name: pgguard-console
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pgguard.console.metadata" -}}
name: {{ include "pgguard.name" . | trunc 55 | trimSuffix "-" }}-console
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pgguard.console.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
