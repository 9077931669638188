# Prometheus rules for a table server's /metrics. The Grafana dashboard beside this file uses the recorded series.
groups:
  - name: gemm-dispatch
    rules:
      # Every replica of the server reports the whole fleet, so replicas are never added up.
      - record: gemm_dispatch:hits:rate10m
        expr: sum by (model, engine, channel) (max by (model, engine, channel, device, op) (rate(gemm_dispatch_hits_total[10m])))
      - record: gemm_dispatch:misses:rate10m
        expr: sum by (model, engine, channel) (max by (model, engine, channel, device, op) (rate(gemm_dispatch_misses_total[10m])))
      - record: gemm_dispatch:saved_gpus:rate10m
        expr: sum by (model, engine, channel) (max by (model, engine, channel, device, op) (rate(gemm_dispatch_saved_gpu_seconds_total[10m])))
      # Ratios are left out below 100 calls a second, where a few calls would decide them.
      - record: gemm_dispatch:calls:rate10m
        expr: gemm_dispatch:hits:rate10m + gemm_dispatch:misses:rate10m > 100
      - record: gemm_dispatch:hit_rate:ratio10m
        expr: gemm_dispatch:hits:rate10m / gemm_dispatch:calls:rate10m
      - record: gemm_dispatch:saved_seconds_per_call:ratio10m
        expr: gemm_dispatch:saved_gpus:rate10m / gemm_dispatch:calls:rate10m

      - alert: GemmDispatchHitRateFell
        expr: gemm_dispatch:hit_rate:ratio10m < 0.8 * avg_over_time(gemm_dispatch:hit_rate:ratio10m[1d] offset 1h)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} in {{ $labels.engine }} on {{ $labels.channel }} hits a fifth less often than it did. See the server's top misses."
      - alert: GemmDispatchCanaryHitsLess
        expr: |
          gemm_dispatch:hit_rate:ratio10m{channel="canary"}
            < ignoring (channel) 0.9 * gemm_dispatch:hit_rate:ratio10m{channel="stable"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} in {{ $labels.engine }} hits less often on canary than on stable. Review it before you promote."
      - alert: GemmDispatchCanarySavesLess
        expr: |
          gemm_dispatch:saved_seconds_per_call:ratio10m{channel="canary"}
            < ignoring (channel) 0.8 * gemm_dispatch:saved_seconds_per_call:ratio10m{channel="stable"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} in {{ $labels.engine }} saves less for each call on canary than on stable. Review it before you promote."
      - alert: GemmDispatchHostsBehind
        expr: max(gemm_dispatch_hosts_behind) > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "Some hosts, or their CUDA graphs, have an old revision. Graphs get new rows when their engine restarts."
      - alert: GemmDispatchHostsSilent
        expr: max(gemm_dispatch_hosts) == 0 and max(max_over_time(gemm_dispatch_hosts[1d])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No host has reported for an hour. Check their token, and that the plugin still loads."
      - alert: GemmDispatchSwitchedOff
        expr: max(gemm_dispatch_switched_off) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The fleet is still switched off. `tuner switch on` undoes that."
      - alert: GemmDispatchServerUnseen
        expr: absent(gemm_dispatch_tables)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus gets no metrics from the table server. It is down, or the scrape lacks its token."
