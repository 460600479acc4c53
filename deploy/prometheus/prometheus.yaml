rule_files: [alerts.yaml]

scrape_configs:
  - job_name: muster
    scheme: https
    # muster.key holds a viewer's key as ID.SECRET. Leave tls_config out if the server has --https-cert.
    authorization: { credentials_file: muster.key }
    tls_config: { ca_file: ca.pem }
    static_configs:
      # Each server, by a name that it advertises.
      - targets: ["localhost:8443"]
