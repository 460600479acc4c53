# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: MusterDown fires when the last server stops
    interval: 1m
    input_series:
      - series: 'up{job="muster", instance="a"}'
        values: 0x20
      - series: 'up{job="muster", instance="b"}'
        values: 1x9 0x10
    alert_rule_test:
      - { alertname: MusterDown, eval_time: 9m }
      - { alertname: MusterDown, eval_time: 11m }
      - alertname: MusterDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No server answers. Check the servers, and the scraper's key." }

  - name: MusterServerDown fires when one of two stops, and is left to MusterDown once both have
    interval: 1m
    input_series:
      - series: 'up{job="muster", instance="a"}'
        values: 0x20
      - series: 'up{job="muster", instance="b"}'
        values: 1x9 0x10
    alert_rule_test:
      - { alertname: MusterServerDown, eval_time: 4m }
      - { alertname: MusterServerDown, eval_time: 12m }
      - alertname: MusterServerDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: warning }
            exp_annotations: { summary: "a does not answer. Other servers still do." }

  - name: MusterDatabaseDown fires when an outage outlasts an election
    interval: 1m
    input_series:
      - series: 'muster_database_up{job="muster", instance="a"}'
        values: 1 0 1 1 0x5
    alert_rule_test:
      - { alertname: MusterDatabaseDown, eval_time: 1m }
      - { alertname: MusterDatabaseDown, eval_time: 2m }
      - alertname: MusterDatabaseDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: critical }
            exp_annotations: { summary: "a cannot reach MongoDB." }

  - name: MusterDiskLow fires once the room for uploads has stayed below the reserve
    interval: 1m
    input_series:
      - series: 'muster_disk_room_bytes{job="muster", instance="a"}'
        values: 9e9x9 1e9x10
      - series: 'muster_disk_reserve_bytes{job="muster", instance="a"}'
        values: 2e9x20
    alert_rule_test:
      - { alertname: MusterDiskLow, eval_time: 13m }
      - alertname: MusterDiskLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: warning }
            exp_annotations: { summary: "The database's disk of a has little room for uploads. Run: muster status" }

  - name: MusterDiskFull fires when uploads are refused, and when MongoDB is down on a full disk
    interval: 1m
    input_series:
      - series: 'muster_disk_room_bytes{job="muster", instance="a"}'
        values: 1e9x9 0x10
      - series: 'muster_disk_free_bytes{job="muster", instance="b"}'
        values: 3e9x9 4096x10
    alert_rule_test:
      - { alertname: MusterDiskFull, eval_time: 9m }
      - alertname: MusterDiskFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: critical }
            exp_annotations: { summary: "The database's disk of a is full. Free some space there." }
          - exp_labels: { job: muster, instance: b, severity: critical }
            exp_annotations: { summary: "The database's disk of b is full. Free some space there." }

  - name: MusterRequestsUnavailable fires when failures rise from 1% to 10%, among many heartbeats
    interval: 1m
    input_series:
      - series: 'muster_requests_total{job="muster", instance="a", operation="heartbeat"}'
        values: 0+9000x60
      - series: 'muster_requests_total{job="muster", instance="a", operation="result"}'
        values: 0+100x60
      - series: 'muster_request_failures_total{job="muster", instance="a", operation="result", code="not_found"}'
        values: 0+50x60
      - series: 'muster_request_failures_total{job="muster", instance="a", operation="result", code="unavailable"}'
        values: 0+1x29 30+10x30
    alert_rule_test:
      - { alertname: MusterRequestsUnavailable, eval_time: 29m }
      - alertname: MusterRequestsUnavailable
        eval_time: 50m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: warning }
            exp_annotations: { summary: "a fails over 5% of requests. Read its log." }

  - name: MusterRequestsSlow fires when a fifth of requests turn slow
    interval: 1m
    input_series:
      - series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", le="1"}'
        values: 0+100x29 3000+80x30
      - series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", le="5"}'
        values: 0+100x60
      - series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - { alertname: MusterRequestsSlow, eval_time: 29m }
      - alertname: MusterRequestsSlow
        eval_time: 55m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: warning }
            exp_annotations: { summary: "a takes over 1 s for one request in 20. Check MongoDB's disk." }

  - name: MusterFilesRunningOut fires when open files pass four fifths
    interval: 1m
    input_series:
      - series: 'process_open_fds{job="muster", instance="a"}'
        values: 700x9 900x10
      - series: 'process_max_fds{job="muster", instance="a"}'
        values: 1000x20
    alert_rule_test:
      - { alertname: MusterFilesRunningOut, eval_time: 9m }
      - alertname: MusterFilesRunningOut
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: muster, instance: a, severity: warning }
            exp_annotations: { summary: "a is near its limit of open files. Raise it, or add a server." }

  - name: MusterHostsOffline fires when a fifth of the hosts go, as seen by two servers
    interval: 1m
    input_series:
      - series: 'muster_hosts{job="muster", instance="a", state="active"}'
        values: 100x40
      - series: 'muster_hosts{job="muster", instance="b", state="active"}'
        values: 100x40
      - series: 'muster_hosts_online{job="muster", instance="a"}'
        values: 95x19 80x20
      - series: 'muster_hosts_online{job="muster", instance="b"}'
        values: 95x19 80x20
    alert_rule_test:
      - { alertname: MusterHostsOffline, eval_time: 19m }
      - { alertname: MusterHostsOffline, eval_time: 25m }
      - alertname: MusterHostsOffline
        eval_time: 31m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations: { summary: "Over a tenth of the active hosts are offline. Run: muster hosts list" }

  - name: MusterHostsPending fires when a host waits for an hour
    interval: 1m
    input_series:
      - series: 'muster_hosts{job="muster", instance="a", state="pending"}'
        values: 1x70
    alert_rule_test:
      - { alertname: MusterHostsPending, eval_time: 59m }
      - alertname: MusterHostsPending
        eval_time: 61m
        exp_alerts:
          - exp_labels: { job: muster, severity: info }
            exp_annotations: { summary: "Hosts wait for approval. Run: muster hosts list --state pending" }

  - name: MusterHostCopied fires when a twin keeps trying, but not after one try
    interval: 1m
    input_series:
      - series: 'muster_connections_total{job="muster", instance="a", outcome="twin"}'
        values: 0 1x19 2+4x20
    alert_rule_test:
      - { alertname: MusterHostCopied, eval_time: 5m }
      - { alertname: MusterHostCopied, eval_time: 15m }
      - alertname: MusterHostCopied
        eval_time: 35m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations:
              { summary: "Two machines use one host's identity. Look for CONFLICT in: muster hosts list" }

  - name: MusterHostProblems fires for a problem that outlasts one failed task's
    interval: 1m
    input_series:
      - series: 'muster_hosts_with_problems{job="muster", instance="a"}'
        values: 1x30
    alert_rule_test:
      - { alertname: MusterHostProblems, eval_time: 16m }
      - alertname: MusterHostProblems
        eval_time: 21m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations:
              { summary: "Hosts report a problem, such as a bad config or a full disk. Run: muster status" }

  - name: MusterDevicesQuarantined fires when a device stays quarantined
    interval: 1m
    input_series:
      - series: 'muster_devices{job="muster", instance="a", state="quarantined"}'
        values: 0x39 1x40
      - series: 'muster_devices{job="muster", instance="a", state="enrolled"}'
        values: 9x80
    alert_rule_test:
      - { alertname: MusterDevicesQuarantined, eval_time: 39m }
      - { alertname: MusterDevicesQuarantined, eval_time: 60m }
      - alertname: MusterDevicesQuarantined
        eval_time: 71m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations: { summary: "Devices are quarantined. Run: muster devices list" }

  - name: MusterQueueStalled fires when neither long tasks nor short ones run
    interval: 1m
    input_series:
      - series: 'muster_tasks{job="muster", instance="a", state="queued"}'
        values: 5x120
      - series: 'muster_tasks{job="muster", instance="a", state="running"}'
        values: 1x39 0x80
      - series: 'muster_tasks_ended_total{job="muster", instance="a", cause="none"}'
        values: 0x39 1+1x39 40x40
    alert_rule_test:
      - { alertname: MusterQueueStalled, eval_time: 39m }
      - { alertname: MusterQueueStalled, eval_time: 79m }
      - alertname: MusterQueueStalled
        eval_time: 119m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations: { summary: "Tasks wait, and none runs. Run: muster tasks list" }

  - name: MusterLabFaults fires when the lab fails tasks, but not when firmware does
    interval: 1m
    input_series:
      - series: 'muster_tasks_ended_total{job="muster", instance="a", cause="action"}'
        values: 0+4x80
      - series: 'muster_tasks_ended_total{job="muster", instance="a", cause="lab"}'
        values: 0x9 1x29 2+1x40
    alert_rule_test:
      - { alertname: MusterLabFaults, eval_time: 39m }
      - alertname: MusterLabFaults
        eval_time: 70m
        exp_alerts:
          - exp_labels: { job: muster, severity: warning }
            exp_annotations: { summary: "The lab has failed over a tenth of recent tasks. Run: muster tasks list" }
