- name: Check the machine
  ansible.builtin.assert:
    that:
      - ansible_facts.distribution == 'Debian'
      - ansible_facts.architecture == 'x86_64'
    fail_msg: Coppice's package is for x86-64 Debian.
    quiet: true

- name: Check the settings
  ansible.builtin.assert:
    that:
      - coppice_master_key | default('') | string is match('^[0-9a-fA-F]{64}$')
      - coppice_database_url | default('') is match('postgres(ql)?://')
      - coppice_store_url | default('') is match('s3://')
      - (coppice_tls_certificate | length > 0) == (coppice_tls_key | length > 0)
    fail_msg: >-
      Set coppice_master_key (64 hex digits), coppice_database_url (postgres://) and coppice_store_url (s3://),
      and both or neither of coppice_tls_certificate and coppice_tls_key.
    quiet: true
  when: coppice_service == 'server'

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ coppice_package }}"
    dest: /var/cache/coppice.deb
    mode: "0644"

- name: Update the package lists
  ansible.builtin.apt:
    update_cache: true
    cache_valid_time: 3600
  changed_when: false

# An upgrade restarts the services that are running.
- name: Install the package
  ansible.builtin.apt:
    deb: /var/cache/coppice.deb

- name: Write the configuration
  ansible.builtin.template:
    src: "{{ item.template }}"
    dest: /etc/coppice/{{ coppice_service }}.{{ item.extension }}
    group: "{{ 'coppice' if coppice_service == 'server' else 'root' }}"
    mode: "{{ item.mode }}"
  loop:
    - { template: settings.toml.j2, extension: toml, mode: "0640" }
    - { template: environment.j2, extension: env, mode: "0600" }
  diff: false
  register: coppice_configuration

- name: Bring up a replica
  ansible.builtin.import_tasks: server.yml
  when: coppice_service == 'server'

- name: Bring up a node
  ansible.builtin.import_tasks: node.yml
  when: coppice_service == 'node'
