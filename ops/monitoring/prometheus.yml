global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Every gateway reports the whole deployment, so scrape one address: a single gateway, or their load balancer.
  - job_name: inferq
    authorization:
      credentials_file: inferq-token # holds INFERQ_TOKEN, and lies beside this file
    static_configs:
      - targets: ["127.0.0.1:8000"]
