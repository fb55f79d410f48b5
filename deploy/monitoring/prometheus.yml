# List every server, coordinator and `fleet serve`, each started with --metrics-port.
# These are the four of `fedbus fleet up DIR --metrics-port 9710`.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fedbus
    static_configs:
      - targets: ["127.0.0.1:9710", "127.0.0.1:9711", "127.0.0.1:9712", "127.0.0.1:9713"]
