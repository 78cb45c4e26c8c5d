apiVersion: 1
providers:
  - name: pgguard
    type: file
    options:
      path: /etc/grafana/dashboards
