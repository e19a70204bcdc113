# Run with: promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: unresponsive fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="unresponsive", severity="failure", action="reboot", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentGpuHung
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: unresponsive, action: reboot}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 does not answer the driver's calls. Action: reboot."
              runbook: docs/alerts.md#gisagentgpuhung
              runbook_url: docs/alerts.md#gisagentgpuhung
      - {alertname: GisagentGpuHung, eval_time: 31m, exp_alerts: []}

  - name: a card that hung before it gave its UUID pages, and one that has a UUID is not counted again
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="unresponsive"}'
        values: 1x10
      - series: 'gisagent_gpus{instance="n2", state="unresponsive"}'
        values: 1x10
      - series: 'gisagent_gpu_state{instance="n2", uuid="GPU-a", state="unresponsive"}'
        values: 1x10
    alert_rule_test:
      - alertname: GisagentGpuHung
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, state: unresponsive}
            exp_annotations:
              summary: "A GPU on n1 does not answer the driver's calls. Action: reboot."
              runbook: docs/alerts.md#gisagentgpuhung
              runbook_url: docs/alerts.md#gisagentgpuhung

  - name: a hung card with no UUID goes on alerting while its daemon is down
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="unresponsive"}'
        values: 1x5 stale _x9 0x5
      - {series: 'up{instance="n1"}', values: 1x5 0x9 1x5}
    alert_rule_test:
      - alertname: GisagentGpuHung
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, state: unresponsive}
            exp_annotations:
              summary: "A GPU on n1 does not answer the driver's calls. Action: reboot."
              runbook: docs/alerts.md#gisagentgpuhung
              runbook_url: docs/alerts.md#gisagentgpuhung
      - {alertname: GisagentGpuHung, eval_time: 18m, exp_alerts: []}

  - name: uncorrectable_ecc fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="uncorrectable_ecc", severity="failure", action="reset", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentEccUncorrectable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: uncorrectable_ecc, action: reset}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has had an uncorrectable ECC error. Action: reset."
              runbook: docs/alerts.md#gisagenteccuncorrectable
              runbook_url: docs/alerts.md#gisagenteccuncorrectable
      - {alertname: GisagentEccUncorrectable, eval_time: 31m, exp_alerts: []}

  - name: ecc_storm fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="ecc_storm", severity="warning", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentEccCorrectable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: ecc_storm, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has a storm of corrected ECC errors. Action: inspect."
              runbook: docs/alerts.md#gisagentecccorrectable
              runbook_url: docs/alerts.md#gisagentecccorrectable
      - {alertname: GisagentEccCorrectable, eval_time: 31m, exp_alerts: []}

  - name: row_remap_failed fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="row_remap_failed", severity="failure", action="replace", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentRemapFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: row_remap_failed, action: replace}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 could not remap a faulty memory row. Action: replace."
              runbook: docs/alerts.md#gisagentremapfailed
              runbook_url: docs/alerts.md#gisagentremapfailed
      - {alertname: GisagentRemapFailed, eval_time: 31m, exp_alerts: []}

  - name: row_remap_pending fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="row_remap_pending", severity="warning", action="reset", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentRemapPending
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: row_remap_pending, action: reset}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 still uses faulty memory. Action: reset."
              runbook: docs/alerts.md#gisagentremappending
              runbook_url: docs/alerts.md#gisagentremappending
      - {alertname: GisagentRemapPending, eval_time: 31m, exp_alerts: []}

  - name: thermal_slowdown fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="thermal_slowdown", severity="warning", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentThermalSlowdown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: thermal_slowdown, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 is slowed by heat. Action: inspect."
              runbook: docs/alerts.md#gisagentthermalslowdown
              runbook_url: docs/alerts.md#gisagentthermalslowdown
      - {alertname: GisagentThermalSlowdown, eval_time: 31m, exp_alerts: []}

  - name: hardware_slowdown fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="hardware_slowdown", severity="failure", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentHardwareSlowdown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: hardware_slowdown, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has its clocks cut by the hardware. Action: inspect."
              runbook: docs/alerts.md#gisagenthardwareslowdown
              runbook_url: docs/alerts.md#gisagenthardwareslowdown
      - {alertname: GisagentHardwareSlowdown, eval_time: 31m, exp_alerts: []}

  - name: pcie_narrow fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="pcie_narrow", severity="warning", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentPcieDegraded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: pcie_narrow, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has too few PCIe lanes under load. Action: inspect."
              runbook: docs/alerts.md#gisagentpciedegraded
              runbook_url: docs/alerts.md#gisagentpciedegraded
      - {alertname: GisagentPcieDegraded, eval_time: 31m, exp_alerts: []}

  - name: nvlinks_lost fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="nvlinks_lost", severity="failure", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentNvlinkDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: nvlinks_lost, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has NVLinks down. Action: inspect."
              runbook: docs/alerts.md#gisagentnvlinkdown
              runbook_url: docs/alerts.md#gisagentnvlinkdown
      - {alertname: GisagentNvlinkDown, eval_time: 31m, exp_alerts: []}

  - name: nvlink_errors fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="nvlink_errors", severity="warning", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentNvlinkErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: nvlink_errors, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has NVLink errors. Action: inspect."
              runbook: docs/alerts.md#gisagentnvlinkerrors
              runbook_url: docs/alerts.md#gisagentnvlinkerrors
      - {alertname: GisagentNvlinkErrors, eval_time: 31m, exp_alerts: []}

  - name: lost fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="lost", severity="failure", action="reboot", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentGpuLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: lost, action: reboot}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 is lost."
              runbook: docs/alerts.md#gisagentgpulost
              runbook_url: docs/alerts.md#gisagentgpulost
      - {alertname: GisagentGpuLost, eval_time: 31m, exp_alerts: []}

  - name: stress_failed fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="stress_failed", severity="failure", action="replace", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentStressFailed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: stress_failed, action: replace}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 failed a stress run."
              runbook: docs/alerts.md#gisagentstressfailed
              runbook_url: docs/alerts.md#gisagentstressfailed
      - {alertname: GisagentStressFailed, eval_time: 31m, exp_alerts: []}

  - name: reset_required fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="reset_required", severity="failure", action="reset", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentGpuFailure
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: reset_required, action: reset}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has the failure reset_required. Action: reset."
              runbook: docs/alerts.md#gisagentgpufailure
              runbook_url: docs/alerts.md#gisagentgpufailure
      - {alertname: GisagentGpuFailure, eval_time: 31m, exp_alerts: []}

  - name: inforom_corrupt fires for as long as it lasts
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="inforom_corrupt", severity="warning", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentGpuWarning
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: inforom_corrupt, action: inspect}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 has the warning inforom_corrupt. Action: inspect."
              runbook: docs/alerts.md#gisagentgpuwarning
              runbook_url: docs/alerts.md#gisagentgpuwarning
      - {alertname: GisagentGpuWarning, eval_time: 31m, exp_alerts: []}

  - name: a card that falls off the bus pages once
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="xid", severity="failure", action="reboot", xid="79", meaning="the GPU fell off the bus", primary="true"}'
        values: 1x30
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="lost", severity="failure", action="reboot", primary="false"}'
        values: 1x30
      - {series: 'gisagent_gpus{instance="n1", state="lost"}', values: 1x30}
      - {series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="lost"}', values: 1x30}
      - {series: 'gisagent_stress_result{instance="n1", uuid="GPU-a", result="fail"}', values: 1x30}
    alert_rule_test:
      - alertname: GisagentXidHardware
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: xid, action: reboot, xid: "79", meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 had XID 79: the GPU fell off the bus. Action: reboot."
              runbook: docs/alerts.md#gisagentxidhardware
              runbook_url: docs/alerts.md#gisagentxidhardware
      - {alertname: GisagentGpuLost, eval_time: 30m, exp_alerts: []}
      - {alertname: GisagentGpuFailure, eval_time: 30m, exp_alerts: []}
      - {alertname: GisagentXidOther, eval_time: 30m, exp_alerts: []}
      - {alertname: GisagentStressFailed, eval_time: 30m, exp_alerts: []}
    promql_expr_test:
      - expr: count(uuid_reason:gisagent_gpu_problem:primary)
        eval_time: 30m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a problem stands while its node is down or paused, until the card is judged again
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="xid", severity="failure", action="reboot", xid="79", meaning="the GPU fell off the bus", primary="true"}'
        values: 1 stale
      - {series: 'up{instance="n1"}', values: 1 0x19 1x20}
      - {series: 'gisagent_gpu_health{instance="n1", uuid="GPU-a", state="unknown"}', values: _x21 1x9 0x9}
      - {series: 'gisagent_gpu_health{instance="n1", uuid="GPU-a", state="healthy"}', values: _x21 0x9 1x9}
    alert_rule_test:
      - alertname: GisagentXidHardware
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: xid, action: reboot, xid: "79", meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 had XID 79: the GPU fell off the bus. Action: reboot."
              runbook: docs/alerts.md#gisagentxidhardware
              runbook_url: docs/alerts.md#gisagentxidhardware
      - alertname: GisagentXidHardware
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: xid, action: reboot, xid: "79", meaning: the GPU fell off the bus}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 had XID 79: the GPU fell off the bus. Action: reboot."
              runbook: docs/alerts.md#gisagentxidhardware
              runbook_url: docs/alerts.md#gisagentxidhardware
      - {alertname: GisagentXidHardware, eval_time: 31m, exp_alerts: []}

  - name: a problem ends five minutes after its node was last scraped
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="xid", severity="failure", action="reboot", xid="79", meaning="the GPU fell off the bus", primary="true"}'
        values: 1 stale
      - {series: 'up{instance="n1"}', values: 1 0x9 stale}
    alert_rule_test:
      - {alertname: GisagentXidHardware, eval_time: 16m, exp_alerts: []}
    promql_expr_test:
      - expr: count(alertname:gisagent_alerts:unanswered{alertname="GisagentXidHardware"})
        eval_time: 14m
        exp_samples: [{labels: '{}', value: 1}]

  - name: a contained error pages no one
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="xid", severity="warning", action="restart_program", xid="94", meaning="contained ECC error", primary="true"}'
        values: 1x30
    alert_rule_test:
      - alertname: GisagentXidOther
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, bus_id: "0000:17:00.0", card: "GPU 3 (0000:17:00.0, serial 165)", reason: xid, action: restart_program, xid: "94", meaning: contained ECC error}
            exp_annotations:
              summary: "GPU 3 (0000:17:00.0, serial 165) on n1 had XID 94: contained ECC error. Action: restart_program."
              runbook: docs/alerts.md#gisagentxidother
              runbook_url: docs/alerts.md#gisagentxidother
      - {alertname: GisagentXidHardware, eval_time: 30m, exp_alerts: []}

  - name: a fabric that is down pages once for all its cards
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-a", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="fabric_not_ready", severity="failure", action="inspect", primary="true"}'
        values: 1x30 stale
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", uuid="GPU-b", bus_id="0000:17:00.0", card="GPU 3 (0000:17:00.0, serial 165)", reason="fabric_not_ready", severity="failure", action="inspect", primary="true"}'
        values: 1x30 stale
    alert_rule_test:
      - alertname: GisagentNodeFailure
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, reason: fabric_not_ready, action: inspect}
            exp_annotations:
              summary: "n1 has the failure fabric_not_ready. Action: inspect."
              runbook: docs/alerts.md#gisagentnodefailure
              runbook_url: docs/alerts.md#gisagentnodefailure
      - {alertname: GisagentGpuFailure, eval_time: 30m, exp_alerts: []}
      - {alertname: GisagentNodeFailure, eval_time: 31m, exp_alerts: []}

  - name: a card that both the daemon and Prometheus miss pages once
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_problem_start_timestamp_seconds{instance="n1", reason="gone", severity="failure", action="reboot", primary="true"}'
        values: _x5 1x20
      - {series: 'gisagent_gpus{instance="n1", state="ok"}', values: 8x4 7x20}
    alert_rule_test:
      - alertname: GisagentGpuMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations:
              summary: "n1 has fewer GPUs than it should."
              runbook: docs/alerts.md#gisagentgpumissing
              runbook_url: docs/alerts.md#gisagentgpumissing

  - name: a card is missed after a day too, until expect_gpus says that it was taken out
    interval: 4m
    input_series:
      - {series: 'gisagent_gpus{instance="n1", state="ok"}', values: 8x2 7x400}
      - {series: 'gisagent_gpus_expected{instance="n1"}', values: _x390 7x10}
    alert_rule_test:
      - alertname: GisagentGpuMissing
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations:
              summary: "n1 has fewer GPUs than it should."
              runbook: docs/alerts.md#gisagentgpumissing
              runbook_url: docs/alerts.md#gisagentgpumissing
      - {alertname: GisagentGpuMissing, eval_time: 1570m, exp_alerts: []}
    promql_expr_test:
      - expr: max(instance:gisagent_gpus:expected)
        eval_time: 25h
        exp_samples: [{labels: '{}', value: 8}]

  - name: readings alone raise nothing, such as x8 of x16 under load
    interval: 1m
    input_series:
      - {series: 'gisagent_gpu_pcie_link_width{instance="n1", uuid="GPU-a"}', values: 8x30}
      - {series: 'gisagent_gpu_pcie_link_max_width{instance="n1", uuid="GPU-a"}', values: 16x30}
      - {series: 'gisagent_gpu_utilization_ratio{instance="n1", uuid="GPU-a"}', values: 1x30}
    alert_rule_test:
      - {alertname: GisagentPcieDegraded, eval_time: 30m, exp_alerts: []}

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
              runbook_url: docs/alerts.md#gisagentgpulost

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
              summary: "n1 has fewer GPUs than it should."
              runbook: docs/alerts.md#gisagentgpumissing
              runbook_url: docs/alerts.md#gisagentgpumissing

  - name: a card that is known to be lost is not also missing
    interval: 1m
    input_series:
      - series: 'gisagent_gpus{instance="n1", state="ok"}'
        values: 8x5 7x19
      - series: 'gisagent_gpus{instance="n1", state="lost"}'
        values: 0x5 1x19
    alert_rule_test:
      - {alertname: GisagentGpuMissing, eval_time: 25m, exp_alerts: []}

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
              runbook_url: docs/alerts.md#gisagentgpuaccesslost

  - name: a card that was always hidden is not
    interval: 1m
    input_series:
      - series: 'gisagent_gpu_state{instance="n1", uuid="GPU-a", state="hidden"}'
        values: 1x15
    alert_rule_test:
      - {alertname: GisagentGpuAccessLost, eval_time: 12m, exp_alerts: []}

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
              runbook_url: docs/alerts.md#gisagentxidapplication
      - {alertname: GisagentXidApplication, eval_time: 20m, exp_alerts: []}
      - alertname: GisagentXidApplication
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, uuid: GPU-a, xid: "31", cause: application, meaning: memory page fault}
            exp_annotations:
              summary: "GPU-a on n1 had XID 31: memory page fault."
              runbook: docs/alerts.md#gisagentxidapplication
              runbook_url: docs/alerts.md#gisagentxidapplication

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
              runbook_url: docs/alerts.md#gisagentmappingconflict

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
              runbook_url: docs/alerts.md#gisagentmappingchanged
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
              runbook_url: docs/alerts.md#gisagentmappingchanged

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
              runbook_url: docs/alerts.md#gisagentdaemondown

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
              runbook_url: docs/alerts.md#gisagentdaemondown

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
              runbook_url: docs/alerts.md#gisagentsourcedown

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
              runbook_url: docs/alerts.md#gisagentsamplesstale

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
              runbook_url: docs/alerts.md#gisagentleftpaused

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
      # This one has given no readings, so nobody knows whether it idled.
      - series: 'gisagent_job_gpu_held_seconds_total{instance="n1", job_id="42", uuid="GPU-c"}'
        values: 0+60x69
      - series: 'gisagent_job_gpu_measured_seconds_total{instance="n1", job_id="42", uuid="GPU-c"}'
        values: 5x69
      - series: 'gisagent_job_gpu_busy_seconds_total{instance="n1", job_id="42", uuid="GPU-c"}'
        values: 5x69
    alert_rule_test:
      - {alertname: GisagentIdleAllocation, eval_time: 30m, exp_alerts: []}
      - alertname: GisagentIdleAllocation
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, job_id: "42", uuid: GPU-a}
            exp_annotations:
              summary: "Job 42 has left GPU-a on n1 idle for an hour."
              runbook: docs/alerts.md#gisagentidleallocation
              runbook_url: docs/alerts.md#gisagentidleallocation
      - {alertname: GisagentIdleAllocation, eval_time: 71m, exp_alerts: []}

  - name: a hung job fires, but not while it waits for a node that works
    interval: 1m
    input_series:
      - series: 'gisagent_job_hung{instance="n1", job_id="42"}'
        values: 1x20 0x5
      - series: 'gisagent_job_gpu_no_progress_seconds{instance="n1", job_id="42", uuid="GPU-a"}'
        values: 60+60x20 0x5
      - series: 'gisagent_job_gpu_no_progress_seconds{instance="n2", job_id="42", uuid="GPU-b"}'
        values: 0x10 60+60x9 0x5
    alert_rule_test:
      - {alertname: GisagentJobHung, eval_time: 10m, exp_alerts: []}
      - alertname: GisagentJobHung
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, job_id: "42"}
            exp_annotations:
              summary: "Job 42 keeps a GPU on n1 busy, and makes no progress."
              runbook: docs/alerts.md#gisagentjobhung
              runbook_url: docs/alerts.md#gisagentjobhung
      - {alertname: GisagentJobHung, eval_time: 22m, exp_alerts: []}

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
              summary: "GPU-a on n1 failed a stress run."
              runbook: docs/alerts.md#gisagentstressfailed
              runbook_url: docs/alerts.md#gisagentstressfailed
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
              runbook_url: docs/alerts.md#gisagentstressinconclusive
      - {alertname: GisagentStressInconclusive, eval_time: 7m, exp_alerts: []}

  - name: a failed diagnosis stands until one passes
    interval: 1m
    input_series:
      - series: 'gisagent_diag_result{instance="n1", uuid="GPU-a", result="fail"}'
        values: 1x4 0x4
      - series: 'gisagent_diag_check{instance="n1", uuid="GPU-a", check="memory_speed", result="fail"}'
        values: 1x4 stale
    alert_rule_test:
      - alertname: GisagentDiagFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, uuid: GPU-a, result: fail}
            exp_annotations:
              summary: "GPU-a on n1 failed its last diagnosis."
              runbook: docs/alerts.md#gisagentdiagfailed
              runbook_url: docs/alerts.md#gisagentdiagfailed
      - {alertname: GisagentDiagFailed, eval_time: 7m, exp_alerts: []}

  - name: a daemon that leaves its node fires until it is back; a node that is deleted does not
    interval: 1m
    input_series:
      - {series: 'gisagent_build_info{job="gpu", instance="n1", version="1"}', values: 1x5 stale _x29 1x5}
      - {series: 'up{job="gpu", instance="n1"}', values: 1x5 stale _x29 1x5}
      - {series: 'kube_node_info{node="n1"}', values: 1x41}
      - {series: 'gisagent_build_info{job="gpu", instance="n2", version="1"}', values: 1x5 stale}
      - {series: 'up{job="gpu", instance="n2"}', values: 1x5 stale}
      - {series: 'kube_node_info{node="n2"}', values: 1x8 stale}
    alert_rule_test:
      - {alertname: GisagentDaemonVanished, eval_time: 20m, exp_alerts: []}
      - alertname: GisagentDaemonVanished
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpu, instance: n1, node: n1}
            exp_annotations:
              summary: "The daemon on n1 is no longer among Prometheus' targets."
              runbook: docs/alerts.md#gisagentdaemonvanished
              runbook_url: docs/alerts.md#gisagentdaemonvanished
      - {alertname: GisagentDaemonVanished, eval_time: 36m, exp_alerts: []}
    promql_expr_test:
      - expr: max by (instance) (instance:gisagent_last_seen:timestamp_seconds)
        eval_time: 40m
        exp_samples:
          - {labels: '{instance="n1"}', value: 2400}
          - {labels: '{instance="n2"}', value: 300}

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
