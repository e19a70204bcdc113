# Run with: promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: a lost card is named, once
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="lost"}'
        values: 1x5
      - series: 'gisagent_gpus{instance="n1", state="lost"}'
        values: 1x5
    alert_rule_test:
      - alertname: GisagentGpuLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, state: lost}
            exp_annotations:
              summary: "GPU-a on n1 is lost."
              runbook: docs/alerts.md#gisagentgpulost

  - name: a lost card without a UUID is reported too
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="lost"}'
        values: 1x5
    alert_rule_test:
      - alertname: GisagentGpuLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, state: lost}
            exp_annotations:
              summary: "A GPU on n1 is lost."
              runbook: docs/alerts.md#gisagentgpulost

  - name: healthy cards are not lost
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="ok"}'
        values: 1x5
      - series: 'gisagent_gpus{instance="n1", state="lost"}'
        values: 0x5
    alert_rule_test:
      - {alertname: GisagentGpuLost, eval_time: 5m, exp_alerts: []}

  - name: a card that is gone after a reboot is missed
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="ok"}'
        values: 8x5 stale _x9 7x10
    alert_rule_test:
      - {alertname: GisagentGpuMissing, eval_time: 5m, exp_alerts: []}
      - alertname: GisagentGpuMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations:
              summary: "n1 has 7 GPUs, fewer than it had in the last day."
              runbook: docs/alerts.md#gisagentgpumissing

  - name: a card that is known to be lost is not also missing
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="ok"}'
        values: 8x5 7x19
      - series: 'gisagent_gpus{instance="n1", state="lost"}'
        values: 0x5 1x19
    alert_rule_test:
      - {alertname: GisagentGpuMissing, eval_time: 25m, exp_alerts: []}

  - name: a card that stays silent is hung, and one slow answer is not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="unresponsive"}'
        values: 1 stale _x3 1x5
    alert_rule_test:
      - {alertname: GisagentGpuHung, eval_time: 3m, exp_alerts: []}
      - alertname: GisagentGpuHung
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, state: unresponsive}
            exp_annotations:
              summary: "GPU-a on n1 does not answer the driver's calls."
              runbook: docs/alerts.md#gisagentgpuhung

  - name: a card that could be opened before is missed
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="ok"}'
        values: 1x3 stale
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="hidden"}'
        values: _x4 1x10
    alert_rule_test:
      - alertname: GisagentGpuAccessLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, state: hidden}
            exp_annotations:
              summary: "The daemon may no longer open GPU-a on n1."
              runbook: docs/alerts.md#gisagentgpuaccesslost

  - name: a card that was always hidden is not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="hidden"}'
        values: 1x15
    alert_rule_test:
      - {alertname: GisagentGpuAccessLost, eval_time: 12m, exp_alerts: []}

  - name: an XID stands its time though the node goes down after one scrape
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="79", cause="hardware", meaning="the GPU fell off the bus"}'
        values: _ 60 stale
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="94", cause="other", meaning="contained ECC error"}'
        values: _ 60 stale
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="31", cause="application", meaning="memory page fault"}'
        values: _ 60 stale
    alert_rule_test:
      - alertname: GisagentXidHardware
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, xid: "79", cause: hardware, meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU-a on n1 had XID 79: the GPU fell off the bus."
              runbook: docs/alerts.md#gisagentxidhardware
      - {alertname: GisagentXidHardware, eval_time: 17m, exp_alerts: []}
      - alertname: GisagentXidOther
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, xid: "94", cause: other, meaning: contained ECC error}
            exp_annotations:
              summary: "GPU-a on n1 had XID 94: contained ECC error."
              runbook: docs/alerts.md#gisagentxidother
      - {alertname: GisagentXidOther, eval_time: 17m, exp_alerts: []}
      - alertname: GisagentXidApplication
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, uuid: GPU-a, xid: "31", cause: application, meaning: memory page fault}
            exp_annotations:
              summary: "GPU-a on n1 had XID 31: memory page fault."
              runbook: docs/alerts.md#gisagentxidapplication
      - {alertname: GisagentXidApplication, eval_time: 17m, exp_alerts: []}

  - name: an XID fires, clears, and fires when it comes again; one of another cause does not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="79", cause="hardware", meaning="the GPU fell off the bus"}'
        values: _ 60x28 1800x5
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="31", cause="application", meaning="memory page fault"}'
        values: _ 60x28 1800x5
    alert_rule_test:
      - alertname: GisagentXidHardware
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, xid: "79", cause: hardware, meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU-a on n1 had XID 79: the GPU fell off the bus."
              runbook: docs/alerts.md#gisagentxidhardware
      - {alertname: GisagentXidHardware, eval_time: 20m, exp_alerts: []}
      - alertname: GisagentXidHardware
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, xid: "79", cause: hardware, meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU-a on n1 had XID 79: the GPU fell off the bus."
              runbook: docs/alerts.md#gisagentxidhardware

  - name: an XID fires, clears, and fires when it comes again; one of another cause does not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="94", cause="other", meaning="contained ECC error"}'
        values: _ 60x28 1800x5
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="79", cause="hardware", meaning="the GPU fell off the bus"}'
        values: _ 60x28 1800x5
    alert_rule_test:
      - alertname: GisagentXidOther
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, xid: "94", cause: other, meaning: contained ECC error}
            exp_annotations:
              summary: "GPU-a on n1 had XID 94: contained ECC error."
              runbook: docs/alerts.md#gisagentxidother
      - {alertname: GisagentXidOther, eval_time: 20m, exp_alerts: []}
      - alertname: GisagentXidOther
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, xid: "94", cause: other, meaning: contained ECC error}
            exp_annotations:
              summary: "GPU-a on n1 had XID 94: contained ECC error."
              runbook: docs/alerts.md#gisagentxidother

  - name: an XID fires, clears, and fires when it comes again; one of another cause does not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="31", cause="application", meaning="memory page fault"}'
        values: _ 60x28 1800x5
      - series: 'gisagent_gpu_xid_timestamp_seconds{instance="n1", uuid="GPU-a", xid="79", cause="hardware", meaning="the GPU fell off the bus"}'
        values: _ 60x28 1800x5
    alert_rule_test:
      - alertname: GisagentXidApplication
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, uuid: GPU-a, xid: "31", cause: application, meaning: memory page fault}
            exp_annotations:
              summary: "GPU-a on n1 had XID 31: memory page fault."
              runbook: docs/alerts.md#gisagentxidapplication
      - {alertname: GisagentXidApplication, eval_time: 20m, exp_alerts: []}
      - alertname: GisagentXidApplication
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, uuid: GPU-a, xid: "31", cause: application, meaning: memory page fault}
            exp_annotations:
              summary: "GPU-a on n1 had XID 31: memory page fault."
              runbook: docs/alerts.md#gisagentxidapplication

  - name: old errors and a reset are no news, and a new error is
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_ecc_errors_total{instance="n1", uuid="GPU-a", type="uncorrectable"}'
        values: 3x9 0x9 1x5
    alert_rule_test:
      - {alertname: GisagentEccUncorrectable, eval_time: 9m, exp_alerts: []}
      - {alertname: GisagentEccUncorrectable, eval_time: 15m, exp_alerts: []}
      - alertname: GisagentEccUncorrectable
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, type: uncorrectable}
            exp_annotations:
              summary: "GPU-a on n1 had a new uncorrectable ECC error."
              runbook: docs/alerts.md#gisagenteccuncorrectable

  - name: a few corrected errors are normal, and a stream is not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_ecc_errors_total{instance="n1", uuid="GPU-a", type="correctable"}'
        values: 0+1x60 70+10x20
    alert_rule_test:
      - {alertname: GisagentEccCorrectable, eval_time: 60m, exp_alerts: []}
      - alertname: GisagentEccCorrectable
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, type: correctable}
            exp_annotations:
              summary: "GPU-a on n1 corrected over 100 ECC errors in an hour."
              runbook: docs/alerts.md#gisagentecccorrectable

  - name: a failed remap fires
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_row_remap_failed{instance="n1", uuid="GPU-a"}'
        values: 0x4 1x4
    alert_rule_test:
      - {alertname: GisagentRemapFailed, eval_time: 4m, exp_alerts: []}
      - alertname: GisagentRemapFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 could not remap a faulty memory row."
              runbook: docs/alerts.md#gisagentremapfailed

  - name: a pending remap fires
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_row_remap_pending{instance="n1", uuid="GPU-a"}'
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: GisagentRemapPending, eval_time: 9m, exp_alerts: []}
      - alertname: GisagentRemapPending
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 needs a reset to take faulty memory out of use."
              runbook: docs/alerts.md#gisagentremappending

  - name: a page that waits to be retired fires
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_retired_pages_pending{instance="n1", uuid="GPU-a"}'
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: GisagentRemapPending, eval_time: 9m, exp_alerts: []}
      - alertname: GisagentRemapPending
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 needs a reset to take faulty memory out of use."
              runbook: docs/alerts.md#gisagentremappending

  - name: heat is seen by the flag, and power capping is not heat
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_slowdown{instance="n1", uuid="GPU-a", reason="power"}'
        values: 1x40
      - series: 'gisagent_gpu_slowdown{instance="n1", uuid="GPU-a", reason="software_thermal"}'
        values: 0x19 1x20
    alert_rule_test:
      - {alertname: GisagentThermalSlowdown, eval_time: 19m, exp_alerts: []}
      - alertname: GisagentThermalSlowdown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 is slowed by heat."
              runbook: docs/alerts.md#gisagentthermalslowdown

  - name: heat between scrapes is seen by the counter
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_slowed_seconds_total{instance="n1", uuid="GPU-a", reason="thermal"}'
        values: 0+1x19 40+20x20
    alert_rule_test:
      - {alertname: GisagentThermalSlowdown, eval_time: 19m, exp_alerts: []}
      - alertname: GisagentThermalSlowdown
        eval_time: 38m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 is slowed by heat."
              runbook: docs/alerts.md#gisagentthermalslowdown

  - name: the power brake fires once, and a moment's flag does not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_slowdown{instance="n1", uuid="GPU-a", reason="hardware"}'
        values: 0 1 0x2 1x5
      - series: 'gisagent_gpu_slowdown{instance="n1", uuid="GPU-a", reason="power_brake"}'
        values: 0x4 1x5
    alert_rule_test:
      - {alertname: GisagentHardwareSlowdown, eval_time: 1m, exp_alerts: []}
      - alertname: GisagentHardwareSlowdown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 has its clocks cut by the hardware."
              runbook: docs/alerts.md#gisagenthardwareslowdown

  - name: a low generation counts only under load
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_pcie_link_generation{instance="n1", uuid="GPU-a"}'
        values: 1x30
      - series: 'gisagent_gpu_pcie_link_max_generation{instance="n1", uuid="GPU-a"}'
        values: 5x30
      - series: 'gisagent_gpu_utilization_ratio{instance="n1", uuid="GPU-a"}'
        values: 0x14 1x15
    alert_rule_test:
      - {alertname: GisagentPcieDegraded, eval_time: 14m, exp_alerts: []}
      - alertname: GisagentPcieDegraded
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 is busy on a narrower or slower PCIe link than it can use."
              runbook: docs/alerts.md#gisagentpciedegraded

  - name: lost lanes count, under MIG too
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_pcie_link_width{instance="n1", uuid="GPU-a"}'
        values: 16x14 8x15
      - series: 'gisagent_gpu_pcie_link_max_width{instance="n1", uuid="GPU-a"}'
        values: 16x30
      - series: 'gisagent_gpu_graphics_activity_ratio{instance="n1", uuid="GPU-a"}'
        values: 1x30
    alert_rule_test:
      - {alertname: GisagentPcieDegraded, eval_time: 14m, exp_alerts: []}
      - alertname: GisagentPcieDegraded
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 is busy on a narrower or slower PCIe link than it can use."
              runbook: docs/alerts.md#gisagentpciedegraded

  - name: a link that goes down fires, and links that were never up do not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_nvlink_links_up{instance="n1", uuid="GPU-a"}'
        values: 18x9 17x9
      - series: 'gisagent_gpu_nvlink_links_up{instance="n1", uuid="GPU-b"}'
        values: 0x19
    alert_rule_test:
      - {alertname: GisagentNvlinkDown, eval_time: 9m, exp_alerts: []}
      - alertname: GisagentNvlinkDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a}
            exp_annotations:
              summary: "GPU-a on n1 has 17 NVLinks up, fewer than it had in the last day."
              runbook: docs/alerts.md#gisagentnvlinkdown

  - name: a recovery fires, and replays do not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_nvlink_errors_total{instance="n1", uuid="GPU-a", type="recovery"}'
        values: 2x9 3x5
      - series: 'gisagent_gpu_nvlink_errors_total{instance="n1", uuid="GPU-a", type="replay"}'
        values: 0+5x15
    alert_rule_test:
      - {alertname: GisagentNvlinkErrors, eval_time: 9m, exp_alerts: []}
      - alertname: GisagentNvlinkErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, type: recovery}
            exp_annotations:
              summary: "GPU-a on n1 had to recover an NVLink."
              runbook: docs/alerts.md#gisagentnvlinkerrors

  - name: a conflict that lasts fires
    interval: 1m
    input_series:
      - series: 'gisagent_mapping_conflicts{instance="n1"}'
        values: 0 1 0x7 1x9
    alert_rule_test:
      - {alertname: GisagentMappingConflict, eval_time: 8m, exp_alerts: []}
      - alertname: GisagentMappingConflict
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: "The sources on n1 disagree about which GPU is which."
              runbook: docs/alerts.md#gisagentmappingconflict

  - name: a change that the daemon counts fires, and clears
    interval: 1m
    input_series:
      - series: 'gisagent_mapping_changes_total{instance="n1"}'
        values: 0x9 1x40
    alert_rule_test:
      - {alertname: GisagentMappingChanged, eval_time: 9m, exp_alerts: []}
      - alertname: GisagentMappingChanged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1}
            exp_annotations:
              summary: "A GPU on n1 came, went or was renumbered."
              runbook: docs/alerts.md#gisagentmappingchanged
      - {alertname: GisagentMappingChanged, eval_time: 45m, exp_alerts: []}

  - name: a minor that changes across a reboot fires
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_info{instance="n1", uuid="GPU-a", nvml_index="0", minor="0"}'
        values: 1x4 stale
      - series: 'gisagent_gpu_info{instance="n1", uuid="GPU-a", nvml_index="0", minor="2"}'
        values: _x15 1x5
    alert_rule_test:
      - alertname: GisagentMappingChanged
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1}
            exp_annotations:
              summary: "A GPU on n1 came, went or was renumbered."
              runbook: docs/alerts.md#gisagentmappingchanged

  - name: a source that takes its number away changes nothing
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_info{instance="n1", uuid="GPU-a", nvml_index="0", minor="0", dcgm_id="1"}'
        values: 1x4 stale
      - series: 'gisagent_gpu_info{instance="n1", uuid="GPU-a", nvml_index="0", minor="0"}'
        values: _x5 1x15
    alert_rule_test:
      - {alertname: GisagentMappingChanged, eval_time: 16m, exp_alerts: []}

  - name: a daemon that stops fires, whatever its job's name, and no other target does
    interval: 1m
    input_series:
      - series: 'up{instance="n1", job="gpus"}'
        values: 1x4 0x10
      - series: 'gisagent_build_info{instance="n1", job="gpus"}'
        values: 1x4 stale
      - series: 'up{instance="n1", job="node"}'
        values: 0x15
    alert_rule_test:
      - {alertname: GisagentDaemonDown, eval_time: 4m, exp_alerts: []}
      - alertname: GisagentDaemonDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, job: gpus}
            exp_annotations:
              summary: "The daemon on n1 cannot be scraped."
              runbook: docs/alerts.md#gisagentdaemondown

  - name: a daemon that never started fires
    interval: 1m
    input_series:
      - series: 'up{instance="n1", job="gisagent"}'
        values: 0x10
    alert_rule_test:
      - {alertname: GisagentDaemonDown, eval_time: 2m, exp_alerts: []}
      - alertname: GisagentDaemonDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, job: gisagent}
            exp_annotations:
              summary: "The daemon on n1 cannot be scraped."
              runbook: docs/alerts.md#gisagentdaemondown

  - name: a source counts only if it is expected, and not during a pause
    interval: 1m
    input_series:
      - series: 'gisagent_source_up{instance="n1", source="dcgm"}'
        values: 0x30
      - series: 'gisagent_source_expected{instance="n1", source="dcgm"}'
        values: 0x9 1x20
      - series: 'gisagent_paused{instance="n1"}'
        values: 0x9 1x9 0x10
    alert_rule_test:
      - {alertname: GisagentSourceDown, eval_time: 9m, exp_alerts: []}
      - {alertname: GisagentSourceDown, eval_time: 19m, exp_alerts: []}
      - alertname: GisagentSourceDown
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, source: dcgm}
            exp_annotations:
              summary: "dcgm does not answer on n1."
              runbook: docs/alerts.md#gisagentsourcedown

  - name: old readings fire, but not during a pause
    interval: 1m
    input_series:
      - series: 'gisagent_sample_age_seconds{instance="n1"}'
        values: 1x4 100+60x15
      - series: 'gisagent_interval_seconds{instance="n1"}'
        values: 1x20
      - series: 'gisagent_paused{instance="n1"}'
        values: 0x4 1x7 0x7
    alert_rule_test:
      - {alertname: GisagentSamplesStale, eval_time: 4m, exp_alerts: []}
      - {alertname: GisagentSamplesStale, eval_time: 12m, exp_alerts: []}
      - alertname: GisagentSamplesStale
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: "The daemon on n1 takes no new readings."
              runbook: docs/alerts.md#gisagentsamplesstale

  - name: a long interval is not staleness
    interval: 1m
    input_series:
      - series: 'gisagent_sample_age_seconds{instance="n1"}'
        values: 0+60x9
      - series: 'gisagent_interval_seconds{instance="n1"}'
        values: 600x9
    alert_rule_test:
      - {alertname: GisagentSamplesStale, eval_time: 9m, exp_alerts: []}

  - name: a pause fires after an hour
    interval: 1m
    input_series:
      - series: 'gisagent_paused{instance="n1"}'
        values: 1x65
    alert_rule_test:
      - {alertname: GisagentLeftPaused, eval_time: 30m, exp_alerts: []}
      - alertname: GisagentLeftPaused
        eval_time: 62m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: "The daemon on n1 has been paused for an hour."
              runbook: docs/alerts.md#gisagentleftpaused

  - name: an idle GPU fires after an hour and until its job ends; a busy one never
    interval: 1m
    input_series:
      - series: 'gisagent_job_running{instance="n1", job_id="42"}'
        values: 1x69 0x5
      - series: 'gisagent_job_gpu_held_seconds_total{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 0+60x69 4140x5
      - series: 'gisagent_job_gpu_busy_seconds_total{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 0+1x69 69x5
      - series: 'gisagent_job_gpu_held_seconds_total{instance="n1", job_id="42", uuid="GPU-b"}'
        values: 0+60x69
      - series: 'gisagent_job_gpu_busy_seconds_total{instance="n1", job_id="42", uuid="GPU-b"}'
        values: 0+30x69
    alert_rule_test:
      - {alertname: GisagentIdleAllocation, eval_time: 30m, exp_alerts: []}
      - alertname: GisagentIdleAllocation
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, job_id: "42", uuid: GPU-a}
            exp_annotations:
              summary: "Job 42 has left GPU-a on n1 idle for an hour."
              runbook: docs/alerts.md#gisagentidleallocation
      - {alertname: GisagentIdleAllocation, eval_time: 71m, exp_alerts: []}

  - name: the verdict fail stands until a run passes
    interval: 1m
    input_series:
      - series: 'gisagent_stress_result{instance="n1", uuid="GPU-a", result="fail"}'
        values: 1x4 0x4
      - series: 'gisagent_stress_result{instance="n1", uuid="GPU-a", result="pass"}'
        values: 0x4 1x4
    alert_rule_test:
      - alertname: GisagentStressFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, result: fail}
            exp_annotations:
              summary: "GPU-a on n1 failed its last stress run."
              runbook: docs/alerts.md#gisagentstressfailed
      - {alertname: GisagentStressFailed, eval_time: 7m, exp_alerts: []}

  - name: the verdict inconclusive stands until a run passes
    interval: 1m
    input_series:
      - series: 'gisagent_stress_result{instance="n1", uuid="GPU-a", result="inconclusive"}'
        values: 1x4 0x4
      - series: 'gisagent_stress_result{instance="n1", uuid="GPU-a", result="pass"}'
        values: 0x4 1x4
    alert_rule_test:
      - alertname: GisagentStressInconclusive
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, uuid: GPU-a, result: inconclusive}
            exp_annotations:
              summary: "GPU-a on n1 could not be tested by its last stress run."
              runbook: docs/alerts.md#gisagentstressinconclusive
      - {alertname: GisagentStressInconclusive, eval_time: 7m, exp_alerts: []}

  - name: the recorded series add up by node and by job
    interval: 1m
    input_series:
      - {series: 'gisagent_gpus{instance="n1", state="ok"}', values: 2x10}
      - {series: 'gisagent_gpus{instance="n1", state="lost"}', values: 1x10}
      - {series: 'gisagent_gpu_power_watts{instance="n1", uuid="GPU-a"}', values: 100x10}
      - {series: 'gisagent_gpu_power_watts{instance="n1", uuid="GPU-b"}', values: 250x10}
      - {series: 'gisagent_gpu_utilization_ratio{instance="n1", uuid="GPU-a"}', values: 1x10}
      - {series: 'gisagent_gpu_graphics_activity_ratio{instance="n1", uuid="GPU-a"}', values: 0x10}
      - {series: 'gisagent_gpu_graphics_activity_ratio{instance="n1", uuid="GPU-b"}', values: 0x10}
      - series: 'gisagent_job_gpu_energy_joules_total{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 6000+6000x10
      - series: 'gisagent_job_gpu_energy_joules_total{instance="n2", job_id="42", uuid="GPU-c"}'
        values: 12000+12000x10
      - series: 'gisagent_job_gpu_held_seconds_total{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 60+60x10
      - series: 'gisagent_job_gpu_busy_seconds_total{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 15+15x10
    promql_expr_test:
      - expr: round(instance:gisagent_gpus:sum, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="n1"}', value: 3}
      - expr: round(instance:gisagent_gpu_power_watts:sum, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="n1"}', value: 350}
      - expr: round(uuid:gisagent_gpu_busy:ratio, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="n1", uuid="GPU-a"}', value: 1}
          - {labels: '{instance="n1", uuid="GPU-b"}', value: 0}
      - expr: round(instance:gisagent_gpu_busy:avg, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="n1"}', value: 0.5}
      - expr: round(job_id:gisagent_job_gpu_energy_joules:rate5m, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{job_id="42"}', value: 300}
      - expr: round(job_id_uuid:gisagent_job_gpu_busy:ratio_rate5m, 0.25)
        eval_time: 10m
        exp_samples:
          - {labels: '{instance="n1", job_id="42", uuid="GPU-a"}', value: 0.25}
