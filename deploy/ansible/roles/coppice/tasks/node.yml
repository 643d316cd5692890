- name: List the fleet's nodes
  ansible.builtin.shell: "{{ coppice_as_operator }} nodes ls --json"
  delegate_to: "{{ groups.replicas[0] }}"
  register: coppice_listed
  changed_when: false

- name: Prepare to join
  when: ansible_facts.nodename not in (coppice_listed.stdout | from_json).nodes | default([]) | map(attribute='name')
  block:
    - name: Make a join token
      ansible.builtin.shell: "{{ coppice_as_operator }} nodes token"
      delegate_to: "{{ groups.replicas[0] }}"
      register: coppice_token
      no_log: true

    - name: Write the join token
      ansible.builtin.copy:
        content: "{{ coppice_token.stdout }}"
        dest: /etc/coppice/join-token
        mode: "0600"
      no_log: true

- name: Start the node agent
  ansible.builtin.systemd_service:
    name: coppice-node
    enabled: true
    state: "{{ 'restarted' if coppice_configuration is changed else 'started' }}"

- name: Wait for the node agent
  ansible.builtin.wait_for:
    path: /var/lib/coppice-node/ready
    timeout: "{{ coppice_node_start_seconds }}"
    msg: The node agent is not ready. `journalctl -u coppice-node` says why.

- name: Remove the join token
  ansible.builtin.file:
    path: /etc/coppice/join-token
    state: absent
