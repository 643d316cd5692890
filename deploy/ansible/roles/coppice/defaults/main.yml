# Required: coppice_master_key (64 hex digits), coppice_database_url and coppice_store_url.

# Files on the machine that runs Ansible.
coppice_package: "{{ playbook_dir }}/../../target/coppice.deb"
coppice_tls_certificate: ""  # Without it, the API is on the replicas' loopback only.
coppice_tls_key: ""
coppice_database_ca: ""  # Installed as /etc/coppice/database-ca.pem, for the URL's sslrootcert.

coppice_domain: localhost
# What nodes dial: each replica, or a balancer that passes TCP through.
coppice_servers: "{{ groups.replicas | map('regex_replace', '$', ':7701') | list }}"
# Metrics take no key and name teams, so set this to an address that only Prometheus can reach.
coppice_telemetry_address: 127.0.0.1

# Sections and keys for server.toml and node.toml, which win over the role's own.
coppice_server_settings: {}
coppice_node_settings: {}
# Variables for the services, such as AWS_ACCESS_KEY_ID. Nodes should get credentials that cannot delete.
coppice_server_environment: {}
coppice_node_environment: {}

# A first start builds the kernel and the base template, and runs the self-test.
coppice_node_start_seconds: 1200
