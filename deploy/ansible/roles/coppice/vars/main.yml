coppice_own_settings:
  server:
    database:
      url: "{{ coppice_database_url | default('') }}"
    store:
      url: "{{ coppice_store_url | default('') }}"
    server:
      master_key: /etc/coppice/master-key
      listen: 127.0.0.1:7700
      domain: "{{ coppice_domain }}"
    tls: "{{ coppice_tls_settings if coppice_tls_certificate else {} }}"
    fleet:
      listen: 0.0.0.0:7701
    telemetry:
      listen: "{{ coppice_telemetry_address }}:7703"
      log_format: json
  node:
    node:
      server: "{{ coppice_servers }}"
      token_file: /etc/coppice/join-token
      listen: 0.0.0.0:7702
      vmm: firecracker
    telemetry:
      listen: "{{ coppice_telemetry_address }}:7704"
      log_format: json
coppice_tls_settings:
  listen: 0.0.0.0:443
  certificate: /etc/coppice/fullchain.pem
  key: /etc/coppice/privkey.pem

coppice_settings: >-
  {{ coppice_own_settings[coppice_service] | combine(lookup('vars', 'coppice_' ~ coppice_service ~ '_settings'), recursive=true) }}
coppice_environment: "{{ lookup('vars', 'coppice_' ~ coppice_service ~ '_environment') }}"

# The key is read where it is kept. Ansible's `environment` would put it on a command line.
coppice_as_operator: COPPICE_URL=http://127.0.0.1:7700 COPPICE_API_KEY=$(cat /etc/coppice/operator-key) coppice
