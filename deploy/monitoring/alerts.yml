# Alert rules, for the scrape jobs `coppice-server` and `coppice-node`.
# Every replica reports the same fleet and team gauges, so those take the maximum and not the sum.
groups:
  - name: coppice-control-plane
    rules:
      - alert: CoppiceNoReplica
        expr: absent(up{job="coppice-server"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica answers. Check `journalctl -u coppice-server`.

      - alert: CoppiceTargetDown
        expr: up{job=~"coppice-(server|node)"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Check `journalctl -u {{ $labels.job }}`."

      - alert: CoppiceDatabaseDown
        expr: coppice_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach PostgreSQL."

      - alert: CoppiceApiErrors
        expr: >-
          sum(rate(coppice_api_requests_total{status=~"5.."}[5m])) / sum(rate(coppice_api_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of API requests fail with a server error.

      - alert: CoppiceSandboxesWaiting
        expr: max(coppice_waiting_sandboxes) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Sandboxes have been waiting to start for 15 minutes. Add nodes.

      # The gauge is 0 before the first collection, so the wait must be longer than the interval.
      - alert: CoppiceCollectionStalled
        expr: time() - max(coppice_last_collection_timestamp_seconds) > 3 * 3600
        for: 3h
        labels: { severity: warning }
        annotations:
          summary: The store is not being collected. A node that is down holds that up until it is removed.

      - alert: CoppiceQuotaNearlyUsed
        expr: max by (team, quota) (coppice_team_quota_used_ratio) > 0.9
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Team {{ $labels.team }} uses over 90% of its {{ $labels.quota }} quota.

  - name: coppice-nodes
    rules:
      - alert: CoppiceNoReadyNode
        expr: max(coppice_nodes{state="ready"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No node is ready, so no sandbox can start. See `coppice nodes ls`.

      - alert: CoppiceNodeDown
        expr: max(coppice_nodes{state="down"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A node is down. Find it with `coppice nodes ls`, and repair or remove it.

      - alert: CoppiceNodeCutOff
        expr: coppice_node_report_age_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot report to any replica."

      - alert: CoppiceStoreDown
        expr: coppice_node_store_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store, so snapshots and uncached reads wait."

      - alert: CoppiceNodeMemoryLow
        expr: coppice_node_available_bytes / coppice_node_memory_bytes < 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has under 5% of its memory available."

      # Renewal is due with 15 days left.
      - alert: CoppiceCertificateNotRenewed
        expr: coppice_node_certificate_expiry_timestamp_seconds - time() < 10 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not renewed its certificate, which has under 10 days left."
