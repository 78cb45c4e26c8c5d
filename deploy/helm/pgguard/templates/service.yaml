apiVersion: v1
kind: Service
metadata:
  {{- include "pgguard.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "pgguard.selector" . | nindent 4 }}
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP:
      timeoutSeconds: {{ int .Values.service.affinitySeconds }}
  ports:
    - {name: postgres, port: {{ int .Values.service.port }}, targetPort: postgres}
    - {name: metrics, port: 9433, targetPort: metrics}
