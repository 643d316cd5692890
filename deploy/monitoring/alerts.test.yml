# Unit tests of the alert rules. Each alert is quiet while all is well or the fault is brief, then fires.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one replica stops, then the other
    interval: 1m
    input_series:
      - { series: 'up{job="coppice-server",instance="a"}', values: 1x4 0x30 }
      - { series: 'up{job="coppice-server",instance="b"}', values: 1x19 0x15 }
      - { series: 'up{job="other",instance="c"}', values: 0x35 }
    alert_rule_test:
      - { alertname: CoppiceTargetDown, eval_time: 9m }
      - alertname: CoppiceTargetDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, job: coppice-server, instance: a }
            exp_annotations:
              summary: a does not answer. Check `journalctl -u coppice-server`.
      - { alertname: CoppiceNoReplica, eval_time: 19m }
      - { alertname: CoppiceNoReplica, eval_time: 21m }
      - alertname: CoppiceNoReplica
        eval_time: 23m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No replica answers. Check `journalctl -u coppice-server`.

  - name: the database goes
    interval: 1m
    input_series:
      - { series: 'coppice_database_up{instance="a"}', values: 1x4 0x5 }
    alert_rule_test:
      - { alertname: CoppiceDatabaseDown, eval_time: 5m }
      - alertname: CoppiceDatabaseDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations:
              summary: a cannot reach PostgreSQL.

  - name: server errors count, and clients' errors do not
    interval: 1m
    input_series:
      - { series: 'coppice_api_requests_total{route="r",status="200"}', values: 0+100x50 }
      - { series: 'coppice_api_requests_total{route="r",status="404"}', values: 0+100x50 }
      - { series: 'coppice_api_requests_total{route="r",status="503"}', values: 0+1x20 50+30x29 }
    alert_rule_test:
      - { alertname: CoppiceApiErrors, eval_time: 20m }
      - { alertname: CoppiceApiErrors, eval_time: 28m }
      - alertname: CoppiceApiErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Over 5% of API requests fail with a server error.

  - name: a burst passes, and a shortage does not
    interval: 1m
    input_series:
      - { series: 'coppice_waiting_sandboxes{instance="a"}', values: 50x9 0x9 3x20 }
    alert_rule_test:
      - { alertname: CoppiceSandboxesWaiting, eval_time: 9m }
      - { alertname: CoppiceSandboxesWaiting, eval_time: 30m }
      - alertname: CoppiceSandboxesWaiting
        eval_time: 36m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: Sandboxes have been waiting to start for 15 minutes. Add nodes.

  - name: a new fleet collects after an hour, and later stops
    interval: 5m
    input_series:
      - { series: 'coppice_last_collection_timestamp_seconds{instance="a"}', values: _x60 0x11 21600x100 }
    alert_rule_test:
      - { alertname: CoppiceCollectionStalled, eval_time: 355m }
      - { alertname: CoppiceCollectionStalled, eval_time: 11h }
      - alertname: CoppiceCollectionStalled
        eval_time: 13h
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The store is not being collected. A node that is down holds that up until it is removed.

  - name: two replicas make one quota alert
    interval: 1m
    input_series:
      - { series: 'coppice_team_quota_used_ratio{instance="a",team="red",quota="memory"}', values: 0.6x19 0.95x20 }
      - { series: 'coppice_team_quota_used_ratio{instance="b",team="red",quota="memory"}', values: 0.6x19 0.95x20 }
    alert_rule_test:
      - { alertname: CoppiceQuotaNearlyUsed, eval_time: 19m }
      - alertname: CoppiceQuotaNearlyUsed
        eval_time: 36m
        exp_alerts:
          - exp_labels: { severity: info, team: red, quota: memory }
            exp_annotations:
              summary: Team red uses over 90% of its memory quota.

  - name: one node goes down, and the other is drained
    interval: 1m
    input_series:
      - { series: 'coppice_nodes{instance="a",state="ready"}', values: 2x9 1x9 0x9 }
      - { series: 'coppice_nodes{instance="a",state="down"}', values: 0x9 1x19 }
    alert_rule_test:
      - { alertname: CoppiceNodeDown, eval_time: 14m }
      - alertname: CoppiceNodeDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: A node is down. Find it with `coppice nodes ls`, and repair or remove it.
      - { alertname: CoppiceNoReadyNode, eval_time: 21m }
      - alertname: CoppiceNoReadyNode
        eval_time: 23m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No node is ready, so no sandbox can start. See `coppice nodes ls`.

  - name: a node is partitioned
    interval: 1m
    input_series:
      - { series: 'coppice_node_report_age_seconds{instance="node"}', values: 2x4 62+60x9 }
      - { series: 'coppice_node_store_up{instance="node"}', values: 1x4 0x9 }
    alert_rule_test:
      - { alertname: CoppiceNodeCutOff, eval_time: 6m }
      - alertname: CoppiceNodeCutOff
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: node }
            exp_annotations:
              summary: node cannot report to any replica.
      - { alertname: CoppiceStoreDown, eval_time: 6m }
      - alertname: CoppiceStoreDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: node }
            exp_annotations:
              summary: node cannot reach the store, so snapshots and uncached reads wait.

  - name: a node fills
    interval: 1m
    input_series:
      - { series: 'coppice_node_memory_bytes{instance="node"}', values: 100x20 }
      - { series: 'coppice_node_available_bytes{instance="node"}', values: 10x9 4x10 }
    alert_rule_test:
      - { alertname: CoppiceNodeMemoryLow, eval_time: 14m }
      - alertname: CoppiceNodeMemoryLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: node }
            exp_annotations:
              summary: node has under 5% of its memory available.

  - name: a certificate with 15 days left is well, and one with 9 is not
    interval: 1m
    input_series:
      - { series: 'coppice_node_certificate_expiry_timestamp_seconds{instance="well"}', values: 1296000x20 }
      - { series: 'coppice_node_certificate_expiry_timestamp_seconds{instance="late"}', values: 777600x20 }
    alert_rule_test:
      - { alertname: CoppiceCertificateNotRenewed, eval_time: 10m }
      - alertname: CoppiceCertificateNotRenewed
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: late }
            exp_annotations:
              summary: late has not renewed its certificate, which has under 10 days left.
