global:
  # Keep this well under the 60 seconds for which a closed session is exported.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: pgguard
    static_configs:
      - targets: ["pgguard:9433"]
