# roles/coppice/defaults/main.yml lists the other settings. Keep the two secrets in Ansible Vault.
all:
  vars:
    coppice_master_key: "{{ vault_master_key }}"
    coppice_database_url: "postgres://coppice:{{ vault_database_password }}@db.example.com/coppice?sslmode=verify-full"
    coppice_store_url: s3://example-bucket/coppice
    coppice_domain: sandboxes.example.com
    coppice_tls_certificate: "{{ inventory_dir }}/fullchain.pem"
    coppice_tls_key: "{{ inventory_dir }}/privkey.pem"
replicas:
  hosts:
    replica-1.example.com:
    replica-2.example.com:
nodes:
  hosts:
    node-1.example.com:
    node-2.example.com:
      coppice_node_settings:
        node:
          labels: { disk: nvme }
