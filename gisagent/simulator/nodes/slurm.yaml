# A one-GPU job on a shared node: its GPU 0 is the host engine's GPU 1.
format_version: 1
driver_version: "460.106.00"
dcgm: {version: "3.3.9", host_engine: true}
visible: [1]
cards:
  - {model: v100, bus_id: "0000:1a:00.0"}
  - {model: v100, bus_id: "0000:1c:00.0"}
  - {model: v100, bus_id: "0000:88:00.0"}
  - {model: v100, bus_id: "0000:8a:00.0"}
