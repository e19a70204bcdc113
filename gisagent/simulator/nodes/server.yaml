# Eight H200s, with the bus-to-minor layout of a real eight-GPU server.
format_version: 1
driver_version: "580.178.04"
dcgm: {version: "4.6.0", host_engine: true, nvswitches: 4}
readings:
  nvlink_links: 18
  nvlink_links_up: 18
  nvlink_tx_bytes: 0
  nvlink_rx_bytes: 0
  crc_flit_nvlink_errors: 0
  crc_data_nvlink_errors: 0
  replay_nvlink_errors: 0
  recovery_nvlink_errors: 0
cards:
  - {model: h200, bus_id: "0000:07:00.0", minor: 2}
  - {model: h200, bus_id: "0000:0b:00.0", minor: 3}
  - {model: h200, bus_id: "0000:48:00.0", minor: 0}
  - {model: h200, bus_id: "0000:4c:00.0", minor: 1}
  - {model: h200, bus_id: "0000:88:00.0", minor: 6}
  - {model: h200, bus_id: "0000:8b:00.0", minor: 7}
  - {model: h200, bus_id: "0000:c8:00.0", minor: 4}
  - {model: h200, bus_id: "0000:cb:00.0", minor: 5}
