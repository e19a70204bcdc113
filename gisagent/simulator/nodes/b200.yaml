# Eight B200s behind NVSwitches, registered with their fabric.
format_version: 1
driver_version: "580.178.04"
dcgm: {version: "4.6.0", host_engine: true}
cards:
  - {model: b200, bus_id: "0000:1b:00.0"}
  - {model: b200, bus_id: "0000:43:00.0"}
  - {model: b200, bus_id: "0000:52:00.0"}
  - {model: b200, bus_id: "0000:61:00.0"}
  - {model: b200, bus_id: "0000:9d:00.0"}
  - {model: b200, bus_id: "0000:c3:00.0"}
  - {model: b200, bus_id: "0000:d1:00.0"}
  - {model: b200, bus_id: "0000:df:00.0"}
