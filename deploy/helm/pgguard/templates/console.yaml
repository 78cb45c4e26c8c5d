{{- $console := .Values.console | default dict }}
{{- if $console.enabled }}
{{- if not (or $console.tlsSecret $console.allowPlaintext) }}
{{- fail "The console takes passwords: set console.tlsSecret, or console.allowPlaintext if an ingress ends TLS." }}
{{- end }}
{{- $oidc := $console.oidc | default dict }}
{{- if and $oidc.issuer (not (and $oidc.clientId $oidc.secret $console.url)) }}
{{- fail "Single sign-on also needs console.oidc.clientId, console.oidc.secret and console.url." }}
{{- end }}
{{- $upstream := include "pgguard.upstream" . }}
{{- with $console.database }}
{{- $upstream = printf "%s&dbname=%s" $upstream (urlquery . | replace "+" "%20") }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $console.tlsSecret) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pgguard.console.metadata" . | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "pgguard.console.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "pgguard.console.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: console
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - console
            - {{ printf "--upstream=%s" $upstream | quote }}
            - --listen=0.0.0.0:9434
            {{- if $console.tlsSecret }}
            - --tls-cert=/etc/pgguard/tls/tls.crt
            - --tls-key=/etc/pgguard/tls/tls.key
            {{- else }}
            - --allow-plaintext-clients
            {{- end }}
            {{- with $console.url }}
            - {{ printf "--url=%s" . | quote }}
            {{- end }}
            {{- if $oidc.issuer }}
            - {{ printf "--oidc-issuer=%s" $oidc.issuer | quote }}
            - {{ printf "--oidc-client-id=%s" $oidc.clientId | quote }}
            - --oidc-client-secret=/etc/pgguard/oidc/client-secret
            {{- end }}
            {{- range $console.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or $oidc.issuer .Values.extraEnv }}
          env:
            {{- if $oidc.issuer }}
            - name: PGGUARD_CONSOLE_DSN
              valueFrom:
                secretKeyRef: {name: {{ quote $oidc.secret }}, key: dsn}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: web, containerPort: 9434}
          startupProbe:
            httpGet: {path: /healthz, port: web, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: web, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          # It stays ready while Postgres is down, so that it can say so.
          readinessProbe:
            httpGet: {path: /healthz, port: web, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson ($console.resources | default dict) }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            {{- if $console.tlsSecret }}
            - {name: tls, mountPath: /etc/pgguard/tls, readOnly: true}
            {{- end }}
            {{- if .Values.upstream.caSecret }}
            - {name: upstream, mountPath: /etc/pgguard/upstream, readOnly: true}
            {{- end }}
            {{- if $oidc.issuer }}
            - {name: oidc, mountPath: /etc/pgguard/oidc, readOnly: true}
            {{- end }}
      volumes:
        {{- if $oidc.issuer }}
        - name: oidc
          secret:
            secretName: {{ quote $oidc.secret }}
            defaultMode: 0440
            items:
              - {key: client-secret, path: client-secret}
        {{- end }}
        {{- with $console.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.upstream.caSecret }}
        - name: upstream
          secret:
            secretName: {{ quote . }}
            items:
              - {key: ca.crt, path: ca.crt}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pgguard.console.metadata" . | nindent 2 }}
  {{- if $console.tlsSecret }}
  annotations:
    # Without this, GKE's Ingress and its health check speak plain HTTP to the pod.
    cloud.google.com/app-protocols: '{"https":"HTTPS"}'
  {{- end }}
spec:
  selector:
    {{- include "pgguard.console.selector" . | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: 9434, targetPort: web}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pgguard.console.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pgguard.console.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.consoleFrom }}
  ingress:
    - from: {{ toJson . }}
      ports:
        - port: 9434
  {{- end }}
{{- end }}
{{- end }}
