# Every server reports the whole fleet's counts, so those take max. Each counts its own traffic, so that takes sum.
groups:
  - name: muster-servers
    rules:
      - alert: MusterDown
        expr: absent(up{job="muster"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No server answers. Check the servers, and the scraper's key." }
      - alert: MusterServerDown
        expr: up{job="muster"} == 0 and on (job) up == 1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} does not answer. Other servers still do." }
      - alert: MusterDatabaseDown
        expr: muster_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot reach MongoDB." }
      - alert: MusterDiskLow
        expr: muster_disk_room_bytes < muster_disk_reserve_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          { summary: "The database's disk of {{ $labels.instance }} has little room for uploads. Run: muster status" }
      - alert: MusterDiskFull
        # The second half holds while a full disk keeps MongoDB down.
        expr: muster_disk_room_bytes == 0 or muster_disk_free_bytes < 96 * 1024 * 1024
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The database's disk of {{ $labels.instance }} is full. Free some space there." }
      - alert: MusterRequestsUnavailable
        # Heartbeats are answered from memory, and would drown the rest.
        expr: >-
          sum by (job, instance) (rate(muster_request_failures_total{code=~"unavailable|internal", operation!="heartbeat"}[5m]))
          > 0.05 * sum by (job, instance) (rate(muster_requests_total{operation!="heartbeat"}[5m]))
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} fails over 5% of requests. Read its log." }
      - alert: MusterRequestsSlow
        expr: >-
          histogram_quantile(0.95, sum by (job, instance, le) (rate(muster_request_duration_seconds_bucket[5m]))) > 1
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} takes over 1 s for one request in 20. Check MongoDB's disk." }
      - alert: MusterFilesRunningOut
        expr: process_open_fds{job="muster"} > 0.8 * process_max_fds
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} is near its limit of open files. Raise it, or add a server." }

  - name: muster-fleet
    rules:
      - alert: MusterHostsOffline
        expr: max by (job) (muster_hosts_online) < 0.9 * max by (job) (muster_hosts{state="active"})
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over a tenth of the active hosts are offline. Run: muster hosts list" }
      - alert: MusterHostsPending
        expr: max by (job) (muster_hosts{state="pending"}) > 0
        for: 1h
        labels: { severity: info }
        annotations: { summary: "Hosts wait for approval. Run: muster hosts list --state pending" }
      - alert: MusterHostCopied
        expr: sum by (job) (increase(muster_connections_total{outcome="twin"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Two machines use one host's identity. Look for CONFLICT in: muster hosts list" }
      - alert: MusterHostProblems
        expr: max by (job) (muster_hosts_with_problems) > 0
        for: 20m
        labels: { severity: warning }
        annotations: { summary: "Hosts report a problem, such as a bad config or a full disk. Run: muster status" }
      - alert: MusterDevicesQuarantined
        expr: max by (job) (muster_devices{state="quarantined"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "Devices are quarantined. Run: muster devices list" }
      - alert: MusterQueueStalled
        expr: >-
          max by (job) (muster_tasks{state="queued"}) > 0
          unless on (job) max by (job) (muster_tasks{state="running"}) > 0
          unless on (job) sum by (job) (increase(muster_tasks_ended_total{cause=~"none|action"}[5m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "Tasks wait, and none runs. Run: muster tasks list" }
      - alert: MusterLabFaults
        # A test that fails is the firmware's fault, and does not count.
        expr: >-
          sum by (job) (increase(muster_tasks_ended_total{cause=~"lab|interrupted|lease_lost"}[30m]))
          > clamp_min(0.1 * sum by (job) (increase(muster_tasks_ended_total[30m])), 2)
        labels: { severity: warning }
        annotations: { summary: "The lab has failed over a tenth of recent tasks. Run: muster tasks list" }
