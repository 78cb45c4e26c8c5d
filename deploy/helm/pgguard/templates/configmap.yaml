{{- if not .Values.policy.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pgguard.metadata" . | nindent 2 }}
data:
  {{- toYaml (dict "policy.toml" .Values.policy.text) | nindent 2 }}
{{ end }}
