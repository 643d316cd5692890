# Nothing sealed under one key opens under another, so a key that is there is never replaced.
- name: Write the master key
  ansible.builtin.copy:
    content: "{{ coppice_master_key }}"
    dest: /etc/coppice/master-key
    force: false
    group: coppice
    mode: "0640"
  no_log: true

# The server reads a renewed certificate without a restart.
- name: Copy the certificates
  ansible.builtin.copy:
    src: "{{ item.source }}"
    dest: /etc/coppice/{{ item.name }}
    group: coppice
    mode: "0640"
  loop:
    - { source: "{{ coppice_tls_certificate }}", name: fullchain.pem }
    - { source: "{{ coppice_tls_key }}", name: privkey.pem }
    - { source: "{{ coppice_database_ca }}", name: database-ca.pem }
  when: item.source | length > 0
  diff: false

- name: Start the replica
  ansible.builtin.systemd_service:
    name: coppice-server
    enabled: true
    state: "{{ 'restarted' if coppice_configuration is changed else 'started' }}"

# Not /readyz, which needs a node.
- name: Wait for the replica, whose log is in `journalctl -u coppice-server`
  ansible.builtin.uri:
    url: http://127.0.0.1:7700/healthz
    use_proxy: false
  register: coppice_health
  until: coppice_health is succeeded
  retries: 60
  delay: 2

- name: Make the operator's key
  ansible.builtin.shell:
    cmd: |
      set -e
      umask 077
      coppice key bootstrap --config server.toml > operator-key.new
      mv operator-key.new operator-key
    chdir: /etc/coppice
    creates: /etc/coppice/operator-key
  when: inventory_hostname == groups.replicas[0]
