# Load with rule_files. GotlDaemonDown expects the scrape job to be named gotl.
groups:
  - name: gotl
    rules:
      - alert: GotlDaemonDown
        expr: up{job="gotl"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. See its unit's journal."
      - alert: GotlLinkDown
        expr: gotl_link_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} has no link. Run gotl doctor there."
      - alert: GotlLoopUnhealthy
        expr: gotl_loop_healthy == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Loop {{ $labels.loop }} is unhealthy at the {{ $labels.role }}. gotl status says why."
      - alert: GotlUnhealthy
        # Only the first named loops have series of their own.
        expr: gotl_healthy == 0 unless on (job, instance) (gotl_loop_healthy == 0 or gotl_link_up == 0)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} has a problem. gotl status says which."
      - alert: GotlAppSilent
        # The daemon judges silence by each app's own period. The other two terms are for one that never started.
        expr: >-
          gotl_loops{role="sensor", reason=~"app_gone|app_silent"} > 0
          or (gotl_last_sample_age_seconds > 30 and gotl_samples_total == 0)
          or (gotl_healthy{role="sensor"} unless on (job, instance) gotl_loops)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "An app at {{ $labels.instance }} has stopped writing, or never began. gotl status names its loops."
      - alert: GotlBeyondTolerance
        expr: gotl_loops_beyond_tolerance{role="sensor"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The link or budget of {{ $labels.instance }} cannot hold {{ $value }} loops within their tolerance."
      - alert: GotlEventsDropped
        expr: increase(gotl_app_events_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Events came to {{ $labels.instance }} that no app read."
      - alert: GotlOverrun
        expr: rate(gotl_app_lines_shed_total[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Apps write faster than {{ $labels.instance }} can read, so it skips old samples."
      - alert: GotlLoopFlapping
        expr: increase(gotl_outages_total[10m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Loop {{ $labels.loop }} keeps going stale. See the receiver's incident files."
      - alert: GotlHighLoss
        expr: rate(gotl_lost_total{role="receiver"}[5m]) / (rate(gotl_lost_total[5m]) + rate(gotl_frames_total[5m])) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Loop {{ $labels.loop }} loses over 30% of its frames. The channel is crowded or the signal weak."
      - alert: GotlGuardTripping
        expr: rate(gotl_guard_trips_total[5m]) / rate(gotl_samples_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The guard trips on over 5% of the samples of loop {{ $labels.loop }}. See the sensor's incident files."
      - alert: GotlUnauthenticFrames
        expr: sum without (reason) (rate(gotl_bad_frames_total{reason=~"unauthentic|unknown_key"}[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hears frames under a key that it does not accept."
      - alert: GotlStalled
        expr: increase(gotl_stalls_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.instance }} stood still for over 0.5 s. Check the host's load and swap."
      - alert: GotlSlowController
        expr: increase(gotl_app_samples_skipped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A controller at {{ $labels.instance }} reads too slowly and has missed samples."
      - alert: GotlBrokerDown
        expr: gotl_broker_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no broker. Control goes on, and traces wait in the spool."
