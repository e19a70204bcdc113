# Idle readings by card model. A reading that is not listed is unsupported on that card.
# The H100 and H200 are as recorded on real ones; the others are plausible, from their data sheets.
common:
  utilization_ratio: 0
  memory_utilization_ratio: 0
  encoder_utilization_ratio: 0
  decoder_utilization_ratio: 0
  memory_used_bytes: 0
  clock_event_reasons: 1
  performance_state: 0
  pcie_replays: 0
  pcie_link_width: 16
  pcie_link_max_width: 16
  pcie_tx_bytes_per_second: 831488
  pcie_rx_bytes_per_second: 593920
  slowed_power_seconds: 0
  slowed_thermal_seconds: 0
  slowed_sync_boost_seconds: 0
  slowed_board_limit_seconds: 0
  slowed_low_utilization_seconds: 16.278586848
  slowed_reliability_seconds: 0
models:
  h200:
    name: NVIDIA H200
    compute_capability: 9.0
    sms: 132
    part_number: 692-2G520-0282-001
    vbios: 96.00.A5.00.1A
    sxm: true
    gpm: true
    readings:
      power_watts: 78.951
      power_limit_watts: 700
      energy_joules: 2187.451
      temperature_celsius: 35
      memory_temperature_celsius: 37
      memory_temperature_limit_celsius: 95
      max_operating_temperature_celsius: 87
      slowdown_temperature_celsius: 89
      shutdown_temperature_celsius: 95
      sm_clock_hertz: 345000000
      memory_clock_hertz: 3201000000
      memory_total_bytes: 150754820096
      memory_reserved_bytes: 644939776
      correctable_ecc_errors: 0
      uncorrectable_ecc_errors: 0
      correctable_lifetime_ecc_errors: 0
      uncorrectable_lifetime_ecc_errors: 1
      correctable_remapped_rows: 0
      uncorrectable_remapped_rows: 0
      row_remap_pending: 0
      row_remap_failed: 0
      pcie_link_generation: 5
      pcie_link_max_generation: 5
  h100:
    name: NVIDIA H100 80GB HBM3
    compute_capability: 9.0
    sms: 132
    part_number: 692-2G520-0200-000
    vbios: 96.00.DA.00.0C
    sxm: true
    gpm: true
    readings:
      power_watts: 130.361
      power_limit_watts: 700
      configured_power_limit_watts: 700
      energy_joules: 104730.534
      temperature_celsius: 48
      thermal_margin_celsius: 39
      memory_temperature_celsius: 50
      memory_temperature_limit_celsius: 95
      max_operating_temperature_celsius: 87
      slowdown_temperature_celsius: 89
      shutdown_temperature_celsius: 95
      sm_clock_hertz: 1980000000
      memory_clock_hertz: 2619000000
      memory_total_bytes: 85520809984
      memory_reserved_bytes: 503316480
      correctable_ecc_errors: 0
      uncorrectable_ecc_errors: 0
      correctable_lifetime_ecc_errors: 0
      uncorrectable_lifetime_ecc_errors: 0
      correctable_remapped_rows: 0
      uncorrectable_remapped_rows: 0
      row_remap_pending: 0
      row_remap_failed: 0
      max_spare_remap_banks: 2560
      high_spare_remap_banks: 0
      partial_spare_remap_banks: 0
      low_spare_remap_banks: 0
      none_spare_remap_banks: 0
      sram_threshold_exceeded: 0
      unrepairable_memory: 0
      channel_repair_pending: 0
      tpc_repair_pending: 0
      inforom_corrupt: 0
      recovery_action: 0
      fabric_state: 0
      pcie_link_generation: 5
      pcie_link_max_generation: 5
  b200:
    name: NVIDIA B200
    compute_capability: 10.0
    sms: 148
    part_number: 692-2G525-0220-000
    vbios: 97.00.9A.00.0F
    sxm: true
    gpm: true
    readings:
      power_watts: 142.5
      power_limit_watts: 1000
      configured_power_limit_watts: 1000
      energy_joules: 310422.7
      temperature_celsius: 33
      thermal_margin_celsius: 54
      memory_temperature_celsius: 34
      memory_temperature_limit_celsius: 95
      max_operating_temperature_celsius: 87
      slowdown_temperature_celsius: 89
      shutdown_temperature_celsius: 95
      sm_clock_hertz: 120000000
      memory_clock_hertz: 3996000000
      memory_total_bytes: 192265846784
      memory_reserved_bytes: 763363328
      correctable_ecc_errors: 0
      uncorrectable_ecc_errors: 0
      correctable_lifetime_ecc_errors: 0
      uncorrectable_lifetime_ecc_errors: 0
      correctable_remapped_rows: 0
      uncorrectable_remapped_rows: 0
      row_remap_pending: 0
      row_remap_failed: 0
      max_spare_remap_banks: 3840
      high_spare_remap_banks: 0
      partial_spare_remap_banks: 0
      low_spare_remap_banks: 0
      none_spare_remap_banks: 0
      sram_threshold_exceeded: 0
      unrepairable_memory: 0
      channel_repair_pending: 0
      tpc_repair_pending: 0
      inforom_corrupt: 0
      recovery_action: 0
      fabric_state: 3
      fabric_status: 0
      # "No" to each of the four troubles, and a correct configuration.
      fabric_health_mask: 426
      pcie_link_generation: 5
      pcie_link_max_generation: 5
      nvlink_links: 18
      nvlink_links_up: 18
      nvlink_tx_bytes: 0
      nvlink_rx_bytes: 0
      malformed_packet_nvlink_errors: 0
      buffer_overrun_nvlink_errors: 0
      receive_nvlink_errors: 0
      remote_nvlink_errors: 0
      general_nvlink_errors: 0
      link_integrity_nvlink_errors: 0
      transmit_discard_nvlink_errors: 0
      successful_recovery_nvlink_errors: 0
      failed_recovery_nvlink_errors: 0
      effective_nvlink_errors: 0
      symbol_nvlink_errors: 0
      effective_nvlink_bit_error_ratio: 0
      symbol_nvlink_bit_error_ratio: 0
  v100:
    name: Tesla V100-SXM2-32GB
    compute_capability: 7.0
    sms: 80
    part_number: 900-2G503-0010-000
    vbios: 88.00.80.00.01
    readings:
      power_watts: 42.5
      power_limit_watts: 300
      configured_power_limit_watts: 300
      energy_joules: 90412.3
      temperature_celsius: 33
      memory_temperature_celsius: 31
      max_operating_temperature_celsius: 83
      slowdown_temperature_celsius: 87
      shutdown_temperature_celsius: 90
      sm_clock_hertz: 135000000
      memory_clock_hertz: 877000000
      memory_total_bytes: 34089730048
      correctable_ecc_errors: 0
      uncorrectable_ecc_errors: 0
      correctable_lifetime_ecc_errors: 12
      uncorrectable_lifetime_ecc_errors: 0
      correctable_retired_pages: 0
      uncorrectable_retired_pages: 0
      retired_pages_pending: 0
      pcie_link_generation: 3
      pcie_link_max_generation: 3
      nvlink_links: 6
      nvlink_links_up: 6
      nvlink_tx_bytes: 0
      nvlink_rx_bytes: 0
      crc_flit_nvlink_errors: 0
      crc_data_nvlink_errors: 0
      replay_nvlink_errors: 0
      recovery_nvlink_errors: 0
  rtx4090:
    name: NVIDIA GeForce RTX 4090
    compute_capability: 8.9
    sms: 128
    vbios: 95.02.3C.00.40
    readings:
      power_watts: 21.4
      power_limit_watts: 450
      energy_joules: 51230.8
      temperature_celsius: 38
      max_operating_temperature_celsius: 90
      slowdown_temperature_celsius: 93
      shutdown_temperature_celsius: 98
      fan_speed_ratio: 0.3
      sm_clock_hertz: 210000000
      memory_clock_hertz: 10501000000
      memory_total_bytes: 25757220864
      memory_reserved_bytes: 361758720
      pcie_link_generation: 4
      pcie_link_max_generation: 4
  rtx3090:
    name: NVIDIA GeForce RTX 3090
    compute_capability: 8.6
    sms: 82
    readings:
      power_watts: 28.2
      power_limit_watts: 350
      energy_joules: 73004.1
      temperature_celsius: 41
      max_operating_temperature_celsius: 93
      slowdown_temperature_celsius: 95
      shutdown_temperature_celsius: 98
      fan_speed_ratio: 0.3
      sm_clock_hertz: 210000000
      memory_clock_hertz: 9751000000
      memory_total_bytes: 25769803776
      memory_reserved_bytes: 333447168
      pcie_link_generation: 4
      pcie_link_max_generation: 4
  # Pascal has no energy counter.
  gtx1080ti:
    name: NVIDIA GeForce GTX 1080 Ti
    compute_capability: 6.1
    sms: 28
    readings:
      power_watts: 12.6
      power_limit_watts: 250
      temperature_celsius: 31
      slowdown_temperature_celsius: 93
      shutdown_temperature_celsius: 96
      fan_speed_ratio: 0.23
      sm_clock_hertz: 139000000
      memory_clock_hertz: 5505000000
      memory_total_bytes: 11811160064
      memory_reserved_bytes: 96468992
      pcie_link_generation: 3
      pcie_link_max_generation: 3
