global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  # Scrape each replica directly, because a load balancer would mix their counters.
  - job_name: quotakeeper
    authorization:
      credentials_file: /prometheus/viewer-token
    static_configs:
      - targets: ["replica-1:8080", "replica-2:8080"]
