apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pgguard.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "pgguard.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "pgguard.labels" . | nindent 8 }}
      annotations:
        checksum/policy: {{ sha256sum .Values.policy.text | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.graceSeconds 10 }}
      automountServiceAccountToken: false
      # Service links would add PGGUARD_* variables, and pgguard reads its flags from those.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "pgguard.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pgguard
          image: "{{ required "Set image.repository to where you pushed the image." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - {{ printf "--upstream=%s" (include "pgguard.upstream" .) | quote }}
            - --listen=0.0.0.0:6433
            - --metrics=0.0.0.0:9433
            - --policy=/etc/pgguard/policy/policy.toml
            - --max-sessions={{ int .Values.maxSessions }}
            - --drain-delay={{ int .Values.drain.delaySeconds }}
            - --drain-grace={{ int .Values.drain.graceSeconds }}
            {{- if .Values.passfileSecret }}
            - --passfile=/etc/pgguard/passfile/pgpass
            {{- end }}
            {{- if .Values.auditLog }}
            - --audit-log=-
            {{- end }}
            {{- if .Values.auditKeySecret }}
            - --audit-key=/etc/pgguard/audit/key
            {{- end }}
            {{- if .Values.webhookKeySecret }}
            - --webhook-key=/etc/pgguard/webhook/key
            {{- end }}
            {{- if .Values.auditRequired }}
            - --audit-required
            {{- end }}
            {{- with (.Values.console).url }}
            - {{ printf "--console-url=%s" . | quote }}
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/pgguard/tls/tls.crt
            - --tls-key=/etc/pgguard/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.upstream.probeSecret .Values.approvalsSecret .Values.extraEnv }}
          env:
            {{- with .Values.upstream.probeSecret }}
            - name: PGGUARD_PROBE_DSN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: dsn}
            {{- end }}
            {{- with .Values.approvalsSecret }}
            - name: PGGUARD_WEBHOOK
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: webhook, optional: true}
            - name: PGGUARD_APPROVALS_DSN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: dsn, optional: true}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: postgres, containerPort: 6433}
            - {name: metrics, containerPort: 9433}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: policy, mountPath: /etc/pgguard/policy, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/pgguard/tls, readOnly: true}
            {{- end }}
            {{- if .Values.upstream.caSecret }}
            - {name: upstream, mountPath: /etc/pgguard/upstream, readOnly: true}
            {{- end }}
            {{- if .Values.auditKeySecret }}
            - {name: audit, mountPath: /etc/pgguard/audit, readOnly: true}
            {{- end }}
            {{- if .Values.webhookKeySecret }}
            - {name: webhook, mountPath: /etc/pgguard/webhook, readOnly: true}
            {{- end }}
            {{- if .Values.passfileSecret }}
            - {name: passfile, mountPath: /etc/pgguard/passfile, readOnly: true}
            {{- end }}
            {{- if .Values.issuerKeysConfigMap }}
            - {name: issuers, mountPath: /etc/pgguard/issuers, readOnly: true}
            {{- end }}
      volumes:
        - name: policy
          configMap:
            name: {{ .Values.policy.existingConfigMap | default (include "pgguard.name" .) | quote }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.passfileSecret }}
        - name: passfile
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.issuerKeysConfigMap }}
        - name: issuers
          configMap:
            name: {{ quote . }}
        {{- end }}
        {{- with .Values.auditKeySecret }}
        - name: audit
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.webhookKeySecret }}
        - name: webhook
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.upstream.caSecret }}
        - name: upstream
          secret:
            secretName: {{ quote . }}
            # An operator's CA Secret may also hold the CA's private key.
            items:
              - {key: ca.crt, path: ca.crt}
        {{- end }}
