# Installs, reconfigures or upgrades a fleet: one replica at a time, then one node at a time.
# It stops at the first machine that does not come back.
- name: Replicas
  hosts: replicas
  become: true
  serial: 1
  any_errors_fatal: true
  roles:
    - role: coppice
      vars:
        coppice_service: server

- name: Nodes
  hosts: nodes
  become: true
  serial: "{{ coppice_nodes_at_once | default(1) }}"
  any_errors_fatal: true
  roles:
    - role: coppice
      vars:
        coppice_service: node
