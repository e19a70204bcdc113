# Recording rules and alerts for gisagent. docs/alerts.md says what to do about each alert.
# They keep whatever labels your scrape adds, and need no particular job name.
# A day is searched in steps ([1d:5m]), which reads a twentieth of the samples.
groups:
  # One group, so that an alert always reads what was recorded just before it.
  - name: gisagent
    rules:
      - record: instance:gisagent_gpus:sum
        expr: sum without (state) (gisagent_gpus)
      - record: instance:gisagent_gpu_power_watts:sum
        expr: sum without (uuid) (gisagent_gpu_power_watts)
      # Under MIG a card has no utilization.
      - record: uuid:gisagent_gpu_busy:ratio
        expr: gisagent_gpu_utilization_ratio or gisagent_gpu_graphics_activity_ratio
      - record: instance:gisagent_gpu_busy:avg
        expr: avg without (uuid) (uuid:gisagent_gpu_busy:ratio)
      - record: job_id:gisagent_job_gpu_energy_joules:rate5m
        expr: sum without (instance, uuid) (rate(gisagent_job_gpu_energy_joules_total[5m]))
      # Time without readings is not idle time. A daemon of the first release has only `held`.
      - record: job_id_uuid:gisagent_job_gpu_busy:ratio_rate5m
        expr: |
          rate(gisagent_job_gpu_busy_seconds_total[5m]) / ((
            rate(gisagent_job_gpu_measured_seconds_total[5m])
              or rate(gisagent_job_gpu_held_seconds_total[5m])
          ) > 0)
      # gisagent_gpu_problem, with the card's name and without a fault's later symptoms.
      # New labels would page again, so in this order:
      # 1. A failure that alerts stays the card's only one until it ends.
      # 2. A problem keeps the card's name, though a card's number can change.
      # 3. A daemon that is down or paused judges no card, so what it last said stands.
      #    While a pod is replaced, its node has no `up` at all.
      - record: uuid_reason:gisagent_gpu_problem:primary
        expr: |
          (
            uuid_reason:gisagent_gpu_problem:primary{severity="failure"}
              and ignoring (bus_id, card, primary) gisagent_gpu_problem_start_timestamp_seconds
          )
          or on (job, instance, uuid) (
            uuid_reason:gisagent_gpu_problem:primary
              and ignoring (bus_id, card, primary)
                gisagent_gpu_problem_start_timestamp_seconds{primary="true"}
            or ignoring (bus_id, card)
              group without (primary) (gisagent_gpu_problem_start_timestamp_seconds{primary="true"})
          )
          or (
            uuid_reason:gisagent_gpu_problem:primary
              and on (job, instance) last_over_time(up[5m])
              unless on (job, instance) gisagent_gpu_health{state!="unknown"} == 1
          )
      # The same as 3, for the alerts that also read something other than a problem.
      - record: alertname:gisagent_alerts:unanswered
        expr: |
          group without (alertstate, severity) (
            ALERTS{alertname=~"Gisagent.+", alertstate="firing"}
              and on (job, instance) last_over_time(up[5m])
              unless on (job, instance) gisagent_gpus
          )
      # After a reboot, nothing but Prometheus remembers a card, so this carries itself forward.
      - record: instance:gisagent_gpus:expected
        expr: |
          gisagent_gpus_expected
          or (
            (
              instance:gisagent_gpus:expected
                or last_over_time(instance:gisagent_gpus:expected[1d:5m])
            ) >= instance:gisagent_gpus:sum
          )
          or instance:gisagent_gpus:sum
      # A target that is no longer discovered has no `up`, so this carries itself forward for a week.
      # The label `node` is for joins with kube-state-metrics.
      - record: instance:gisagent_last_seen:timestamp_seconds
        expr: |
          label_replace(
            max without (version, python_version) (timestamp(gisagent_build_info)),
            "node", "$1", "instance", "(.*)"
          )
          or on (instance) (
            instance:gisagent_last_seen:timestamp_seconds
              or on (instance) last_over_time(instance:gisagent_last_seen:timestamp_seconds[1h:5m])
          ) > time() - 7 * 86400

      # A card that was lost before the daemon saw it has no UUID, and is only counted.
      - alert: GisagentGpuLost
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{reason="lost"}
            or (gisagent_gpus{state="lost"} > 0 unless ignoring (uuid) gisagent_gpu_state{state="lost"})
            or on (job, instance, uuid)
              alertname:gisagent_alerts:unanswered{alertname="GisagentGpuLost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ or $labels.card "A GPU" }} on {{ $labels.instance }} is lost.
          runbook: docs/alerts.md#gisagentgpulost
          runbook_url: docs/alerts.md#gisagentgpulost

      - alert: GisagentGpuMissing
        expr: |
          group without (reason, severity, action) (
            uuid_reason:gisagent_gpu_problem:primary{reason=~"gone|expect_gpus"}
          ) or instance:gisagent_gpus:sum < instance:gisagent_gpus:expected
            or on (job, instance)
              alertname:gisagent_alerts:unanswered{alertname="GisagentGpuMissing"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} has fewer GPUs than it should.
          runbook: docs/alerts.md#gisagentgpumissing
          runbook_url: docs/alerts.md#gisagentgpumissing

      # A card that hung before the daemon saw it may have no UUID either.
      - alert: GisagentGpuHung
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{reason="unresponsive"}
            or on (job, instance) (
              gisagent_gpus{state="unresponsive"} > 0
                unless ignoring (uuid) gisagent_gpu_state{state="unresponsive"}
            )
            or on (job, instance, uuid)
              alertname:gisagent_alerts:unanswered{alertname="GisagentGpuHung"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ or $labels.card "A GPU" }} on {{ $labels.instance }} does not answer the driver's
            calls. Action: reboot.
          runbook: docs/alerts.md#gisagentgpuhung
          runbook_url: docs/alerts.md#gisagentgpuhung

      - alert: GisagentGpuAccessLost
        expr: |
          gisagent_gpu_state{state="hidden"} == 1
            and ignoring (state) last_over_time(gisagent_gpu_state{state="ok"}[1d:5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The daemon may no longer open
            {{ range printf "topk(1, gisagent_gpu_info{uuid=%q})" $labels.uuid | query }}GPU
            {{ with .Labels.nvidia_smi_index }}{{ . }} {{ end }}at {{ .Labels.bus_id }}{{ else }}
            {{- $labels.uuid }}{{ end }} on {{ $labels.instance }}.
          runbook: docs/alerts.md#gisagentgpuaccesslost
          runbook_url: docs/alerts.md#gisagentgpuaccesslost

      - alert: GisagentXidHardware
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="xid", severity="failure"}
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} had XID {{ $labels.xid }}:
            {{ $labels.meaning }}. Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentxidhardware
          runbook_url: docs/alerts.md#gisagentxidhardware

      - alert: GisagentXidOther
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="xid", severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} had XID {{ $labels.xid }}:
            {{ $labels.meaning }}. Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentxidother
          runbook_url: docs/alerts.md#gisagentxidother

      # No problem of the card's, so it ends by its age. increase() would miss a code's first.
      - alert: GisagentXidApplication
        expr: |
          time() - last_over_time(gisagent_gpu_xid_timestamp_seconds{cause="application"}[15m])
            < 15 * 60
        labels: {severity: info}
        annotations:
          summary: >-
            {{ range printf "topk(1, gisagent_gpu_info{uuid=%q})" $labels.uuid | query }}GPU
            {{ with .Labels.nvidia_smi_index }}{{ . }} {{ end }}at {{ .Labels.bus_id }}{{ else }}
            {{- $labels.uuid }}{{ end }} on {{ $labels.instance }} had XID {{ $labels.xid }}:
            {{ $labels.meaning }}.
          runbook: docs/alerts.md#gisagentxidapplication
          runbook_url: docs/alerts.md#gisagentxidapplication

      - alert: GisagentEccUncorrectable
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="uncorrectable_ecc"}
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has had an uncorrectable ECC error. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagenteccuncorrectable
          runbook_url: docs/alerts.md#gisagenteccuncorrectable

      - alert: GisagentEccCorrectable
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="ecc_storm", severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has a storm of corrected ECC errors.
            Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentecccorrectable
          runbook_url: docs/alerts.md#gisagentecccorrectable

      - alert: GisagentRemapFailed
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="row_remap_failed"}
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} could not remap a faulty memory row.
            Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentremapfailed
          runbook_url: docs/alerts.md#gisagentremapfailed

      - alert: GisagentRemapPending
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{
            reason=~"row_remap_pending|retired_pages_pending", severity="warning"
          }
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} still uses faulty memory. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentremappending
          runbook_url: docs/alerts.md#gisagentremappending

      - alert: GisagentThermalSlowdown
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="thermal_slowdown", severity="warning"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} is slowed by heat. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentthermalslowdown
          runbook_url: docs/alerts.md#gisagentthermalslowdown

      - alert: GisagentHardwareSlowdown
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="hardware_slowdown"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has its clocks cut by the hardware. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagenthardwareslowdown
          runbook_url: docs/alerts.md#gisagenthardwareslowdown

      - alert: GisagentPcieDegraded
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="pcie_narrow", severity="warning"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has too few PCIe lanes under load. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentpciedegraded
          runbook_url: docs/alerts.md#gisagentpciedegraded

      - alert: GisagentNvlinkDown
        expr: uuid_reason:gisagent_gpu_problem:primary{reason=~"nvlinks_lost|expect_nvlinks"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has NVLinks down. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentnvlinkdown
          runbook_url: docs/alerts.md#gisagentnvlinkdown

      - alert: GisagentNvlinkErrors
        expr: uuid_reason:gisagent_gpu_problem:primary{reason="nvlink_errors", severity="warning"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has NVLink errors. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentnvlinkerrors
          runbook_url: docs/alerts.md#gisagentnvlinkerrors

      # These three take every problem that has no alert of its own for its severity.
      - alert: GisagentGpuFailure
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{
            severity="failure",
            uuid!="",
            reason!~"lost|unresponsive|gone|expect_gpus|xid|uncorrectable_ecc|row_remap_failed",
            reason!~"hardware_slowdown|nvlinks_lost|expect_nvlinks|stress_failed",
            reason!~"cuda_cannot_start|fabric_not_ready|sxid|expect_driver"
          }
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.card }} on {{ $labels.instance }} has the failure {{ $labels.reason }}.
            Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentgpufailure
          runbook_url: docs/alerts.md#gisagentgpufailure

      - alert: GisagentGpuWarning
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{
            severity="warning",
            reason!~"xid|ecc_storm|row_remap_pending|retired_pages_pending",
            reason!~"thermal_slowdown|pcie_narrow|nvlink_errors"
          }
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with $labels.card }}{{ . }} on {{ end }}{{ $labels.instance }} has the warning
            {{ $labels.reason }}. Action: {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentgpuwarning
          runbook_url: docs/alerts.md#gisagentgpuwarning

      # A fault that every card shows, or that belongs to none, is one alert for the node.
      - alert: GisagentNodeFailure
        expr: |
          group without (uuid, bus_id, card) (
            uuid_reason:gisagent_gpu_problem:primary{
              reason=~"cuda_cannot_start|fabric_not_ready|sxid|expect_driver"
            } or uuid_reason:gisagent_gpu_problem:primary{
              severity="failure", uuid="", reason!~"gone|expect_gpus"
            }
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} has the failure {{ $labels.reason }}. Action:
            {{ $labels.action }}.
          runbook: docs/alerts.md#gisagentnodefailure
          runbook_url: docs/alerts.md#gisagentnodefailure

      - alert: GisagentMappingConflict
        expr: gisagent_mapping_conflicts > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sources on {{ $labels.instance }} disagree about which GPU is which."
          runbook: docs/alerts.md#gisagentmappingconflict
          runbook_url: docs/alerts.md#gisagentmappingconflict

      # The second half sees a change across a reboot, which the daemon cannot count.
      - alert: GisagentMappingChanged
        expr: |
          increase(gisagent_mapping_changes_total[30m]) > 0
          or
          group without (uuid) (
            count without (nvml_index, minor) (
              group without (
                bus_id, name, nvidia_smi_index, cuda_index, torch_index, dcgm_id, slurm_index
              ) (last_over_time(gisagent_gpu_info{nvml_index!="", minor!=""}[30m]))
            ) > 1
          )
        labels: {severity: info}
        annotations:
          summary: "A GPU on {{ $labels.instance }} came, went or was renumbered."
          runbook: docs/alerts.md#gisagentmappingchanged
          runbook_url: docs/alerts.md#gisagentmappingchanged

      - alert: GisagentDaemonDown
        expr: |
          up{job=~".*gisagent.*"} == 0
            or up == 0 and on (job, instance) last_over_time(gisagent_build_info[1d:5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} cannot be scraped."
          runbook: docs/alerts.md#gisagentdaemondown
          runbook_url: docs/alerts.md#gisagentdaemondown

      # In this order:
      # 1. Kubernetes still has the node. Or it never had it, and then nothing tells whether the
      #    node was removed on purpose, so the alert ends after two hours.
      # 2. Not a new node that has an old one's name.
      # 3. Not yet a node that is in maintenance, as during an upgrade by the GPU Operator.
      - alert: GisagentDaemonVanished
        expr: |
          (
            instance:gisagent_last_seen:timestamp_seconds
              and on (node) last_over_time(kube_node_info[5m])
            or instance:gisagent_last_seen:timestamp_seconds > time() - 2 * 3600
              unless on (node) last_over_time(kube_node_info[3h:5m])
          )
          unless on (job, instance) up
          unless instance:gisagent_last_seen:timestamp_seconds
            < on (node) group_left () max by (node) (kube_node_created)
          unless (
            time() - instance:gisagent_last_seen:timestamp_seconds < 7200
              and on (node) (
                kube_node_spec_unschedulable == 1
                  or kube_node_labels{label_nvidia_com_gpu_deploy_operator_validator=~".*paused.*"}
                  or kube_node_labels{label_nvidia_com_gpu_deploy_device_plugin=~".*paused.*"}
              )
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} is no longer among Prometheus' targets."
          runbook: docs/alerts.md#gisagentdaemonvanished
          runbook_url: docs/alerts.md#gisagentdaemonvanished

      - alert: GisagentSourceDown
        expr: |
          gisagent_source_up == 0 and gisagent_source_expected == 1
            unless ignoring (source) gisagent_paused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} does not answer on {{ $labels.instance }}."
          runbook: docs/alerts.md#gisagentsourcedown
          runbook_url: docs/alerts.md#gisagentsourcedown

      - alert: GisagentSamplesStale
        expr: |
          gisagent_sample_age_seconds > 60 + 3 * gisagent_interval_seconds
            unless gisagent_paused == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} takes no new readings."
          runbook: docs/alerts.md#gisagentsamplesstale
          runbook_url: docs/alerts.md#gisagentsamplesstale

      - alert: GisagentLeftPaused
        expr: gisagent_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} has been paused for an hour."
          runbook: docs/alerts.md#gisagentleftpaused
          runbook_url: docs/alerts.md#gisagentleftpaused

      - alert: GisagentIdleAllocation
        expr: |
          job_id_uuid:gisagent_job_gpu_busy:ratio_rate5m < 0.05
            and ignoring (uuid) gisagent_job_running == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            Job {{ $labels.job_id }} has left {{ $labels.uuid }} on {{ $labels.instance }} idle
            for an hour.
          runbook: docs/alerts.md#gisagentidleallocation
          runbook_url: docs/alerts.md#gisagentidleallocation

      # A node may well wait for another that still works.
      - alert: GisagentJobHung
        expr: |
          gisagent_job_hung == 1
            unless on (job_id) gisagent_job_gpu_no_progress_seconds < 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_id }} keeps a GPU on {{ $labels.instance }} busy, and makes no
            progress.
          runbook: docs/alerts.md#gisagentjobhung
          runbook_url: docs/alerts.md#gisagentjobhung

      # A run also fails for what is no problem of health, such as a slow card.
      # The reasons below raise stress_failed, and must not page again once that is cleared.
      - alert: GisagentStressFailed
        expr: |
          uuid_reason:gisagent_gpu_problem:primary{reason="stress_failed"}
            or (
              gisagent_stress_result{result="fail"} == 1
                unless on (instance, uuid) uuid_reason:gisagent_gpu_problem:primary{severity="failure"}
                unless on (instance, uuid) gisagent_stress_reason{
                  reason=~"wrong_result|wrong_reference|memory_error|hang|cuda_error"
                }
            )
            or on (job, instance, uuid)
              alertname:gisagent_alerts:unanswered{alertname="GisagentStressFailed"}
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.card }}{{ . }}{{ else -}}
            {{ range printf "topk(1, gisagent_gpu_info{uuid=%q})" $labels.uuid | query }}GPU
            {{ with .Labels.nvidia_smi_index }}{{ . }} {{ end }}at {{ .Labels.bus_id }}{{ else }}
            {{- $labels.uuid }}{{ end }}{{ end }} on {{ $labels.instance }} failed a stress run.
          runbook: docs/alerts.md#gisagentstressfailed
          runbook_url: docs/alerts.md#gisagentstressfailed

      - alert: GisagentStressInconclusive
        expr: gisagent_stress_result{result="inconclusive"} == 1
        labels: {severity: info}
        annotations:
          summary: >-
            {{ range printf "topk(1, gisagent_gpu_info{uuid=%q})" $labels.uuid | query }}GPU
            {{ with .Labels.nvidia_smi_index }}{{ . }} {{ end }}at {{ .Labels.bus_id }}{{ else }}
            {{- $labels.uuid }}{{ end }} on {{ $labels.instance }} could not be tested by its last
            stress run.
          runbook: docs/alerts.md#gisagentstressinconclusive
          runbook_url: docs/alerts.md#gisagentstressinconclusive

      # Not if each failed check has an alert already. `units` and `memory` raise stress_failed.
      # `health` and `node` have none if only the diagnosis was told what to expect.
      - alert: GisagentDiagFailed
        expr: |
          (
            gisagent_diag_result{result="fail"} == 1
              unless on (instance, uuid) uuid_reason:gisagent_gpu_problem:primary{severity="failure"}
              unless on (instance, uuid) (
                gisagent_diag_check{result="fail"}
                  unless on (instance, uuid) (
                    gisagent_diag_check{result="fail", check!~"health|node|units|memory"}
                      or gisagent_diag_check{result="fail", check=~"health|node"}
                        unless on (instance) uuid_reason:gisagent_gpu_problem:primary
                  )
              )
          )
          or on (job, instance, uuid)
            alertname:gisagent_alerts:unanswered{alertname="GisagentDiagFailed"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ range printf "topk(1, gisagent_gpu_info{uuid=%q})" $labels.uuid | query }}GPU
            {{ with .Labels.nvidia_smi_index }}{{ . }} {{ end }}at {{ .Labels.bus_id }}{{ else }}
            {{- $labels.uuid }}{{ end }} on {{ $labels.instance }} failed its last diagnosis.
          runbook: docs/alerts.md#gisagentdiagfailed
          runbook_url: docs/alerts.md#gisagentdiagfailed
